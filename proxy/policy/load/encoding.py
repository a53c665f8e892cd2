"""Decoding a file into the text that its author saw in an editor."""

import json
import re

from egressgate.proxy.policy.load.problems import ParseError

# Pasted from a web page or a document, these look like spaces and are meant as spaces.
_WIDE_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
# YAML ends a line at U+0085, U+2028 and U+2029, and a reviewer's screen does not, so a rule could hide in
# a comment. Direction overrides can disguise one too. YAML itself forbids the other control characters.
_INVISIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]")


def decode_text(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ParseError(line, f"this is not {error.encoding.upper()} text. Save the file as UTF-8.") from None
    text = text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if found := _INVISIBLE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ParseError(line, f"there is an invisible character here (U+{ord(found[0]):04X}). Delete it.")
    return _WIDE_SPACE.sub(" ", text)
