"""Keeping a stranger's policy from having one of the user's own files parsed, since the errors would quote it."""

import re
from contextlib import suppress
from pathlib import Path

from egressgate.proxy.policy import keys
from egressgate.proxy.policy.load.encoding import decode_text
from egressgate.proxy.policy.load.files import Files
from egressgate.proxy.policy.load.problems import ParseError

_BEFORE_FIRST_KEY = r"""(?:[\s{"']|[#%].*|---|&\S+)*+"""
_START = re.compile(rf"""{_BEFORE_FIRST_KEY}(?:(?:egress|<<|{"|".join(keys.SECTION)})["']?\s*:|\Z)""", re.IGNORECASE)


def read_policy_file(files: Files, path: Path, policy: Path, max_bytes: int) -> bytes:
    """Read one of a policy's files. Raise `OSError` if it is outside the policy's folder, and is something else."""
    data = files.read(path, max_bytes)
    if not Path(files.identity(path)).is_relative_to(files.identity(policy.parent)):
        with suppress(ParseError):  # The loader says what is wrong with its encoding.
            if not _START.match(decode_text(data)):
                raise OSError(0, "it is outside the policy's folder, and does not start with a key of a policy")
    return data
