"""Say where each of the task's paths leads, and why it cannot be read."""

import errno
import json
import os
import sys
from pathlib import Path


def main() -> None:
    paths = json.loads(sys.argv[1])["paths"]
    print(json.dumps([(os.path.realpath(path), error_of(Path(path))) for path in paths]))


def error_of(path: Path) -> str | None:
    try:
        path.open("rb").close()
    except OSError as error:
        return errno.errorcode[error.errno or errno.EIO]
    return None


if __name__ == "__main__":
    main()
