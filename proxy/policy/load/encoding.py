"""From the bytes that an editor saved to the text that their author saw."""

import codecs
import re

from egressgate.proxy.policy.load.problems import ParseError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Pasted from a web page or a document, these look like spaces and are meant as spaces.
_WIDE_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u3000]")
# YAML ends a line at U+0085, U+2028 and U+2029, and a reviewer's screen does not, so a rule could hide in
# a comment. Direction overrides can disguise one too. YAML itself forbids the other control characters.
_INVISIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]")


def decode_text(data: bytes) -> str:
    encoding = _detect(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ParseError(line, f"this is not {encoding.upper()} text. Save the file as UTF-8.") from None
    text = text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if found := _INVISIBLE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ParseError(line, f"there is an invisible character here (U+{ord(found[0]):04X}). Delete it.")
    return _WIDE_SPACE.sub(" ", text)


def _detect(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data[:1] == b"\0":
        return "utf-16-be"
    return "utf-16-le" if data[1:2] == b"\0" else "utf-8"
