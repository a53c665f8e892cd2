"""`python -m bench.false_alarms FOLDER...`: scan what holds no secret, and name whatever is flagged.

Each source file in the folders is scanned as it is, and as a coding agent would send it to a model. Then comes random
data in the encodings of signatures, encrypted reasoning and images.
"""

import base64
import json
import random
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from egressgate.proxy.content.secret_scan import StreamScan, well_known
from egressgate.proxy.policy.terms import SecretKind

_SUFFIX = re.compile(r"\.(pyi?|m?js|ts|go|rs|java|c|h|sh|md|rst|json|ya?ml|toml|html)")
_ENCODINGS: dict[str, Callable[[bytes], bytes]] = {
    "URL-safe base64": base64.urlsafe_b64encode,
    "base64": base64.b64encode,
}
_BODIES, _BLOCKS, _BLOCK = 500, 250, 3000
"""Each random body has a megabyte, in many blocks, since the start of a block is where a key could seem to begin."""


def main(folders: list[str]) -> None:
    count, size, flagged = 0, 0, Counter[str]()
    for path in _files(folders):
        data = path.read_bytes()
        count, size = count + 1, size + len(data)
        for form, body in (("as they are", data), ("in a model request", _tool_result(data))):
            found = _kinds_in(body)
            flagged[form] += bool(found)
            if found:
                print(", ".join(sorted(found)), path, f"({form})")
    for form, number in flagged.items():
        print(f"{number} of {count:,} files were flagged {form}, in {size / 10**6:,.0f} MB.")
    chance = random.Random(0)
    for name, encode in _ENCODINGS.items():
        bodies = (b'","'.join(encode(chance.randbytes(_BLOCK)) for _ in range(_BLOCKS)) for _ in range(_BODIES))
        print(f"{sum(bool(_kinds_in(body)) for body in bodies)} of {_BODIES} megabytes of random {name} were flagged.")


def _kinds_in(data: bytes) -> set[SecretKind]:
    found: set[SecretKind] = set()
    search = StreamScan([well_known()], (), found.add)
    for _ in search.feed(data):
        pass
    search.finish()
    return found


def _tool_result(data: bytes) -> bytes:
    """Return a file as an agent's tool shows it, with a number before each line, in JSON."""
    lines = [f"{number}\t{line}" for number, line in enumerate(data.decode(errors="replace").split("\n"), 1)]
    return json.dumps({"type": "tool_result", "content": "\n".join(lines)}, ensure_ascii=False).encode()


def _files(folders: list[str]) -> Iterator[Path]:
    paths = (path for folder in folders for path in sorted(Path(folder).resolve().rglob("*")))
    return (path for path in paths if _SUFFIX.fullmatch(path.suffix) and path.is_file() and not path.is_symlink())


if __name__ == "__main__":
    main(sys.argv[1:])
