"""Putting this Python and the first process's code in a sandbox, wherever on the host they are installed."""

import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from egressgate.netpolicy.sandbox.workspace.mounts import Mount

OURS = "/run/egressgate"
_PREFIX = f"{OURS}/python"
_CODE = f"{OURS}/code"
_FLAGS = ("-I", "-S", "-X", "utf8")
_INIT = f"import sys; sys.path.append({_CODE!r}); from backends.process.inside import init; init.main()"


class Interpreter(NamedTuple):
    words: list[str]
    mounts: list[Mount]

    @property
    def init(self) -> list[str]:
        return [*self.words, "-c", _INIT]


def interpreter() -> Interpreter:
    """Return the Python that runs this, less its virtual environment and its packages."""
    program, prefix = Path(sys._base_executable).resolve(), Path(sys.base_prefix).resolve()  # type: ignore[attr-defined]
    code = Mount(f"{_CODE}/backends", Path(__file__).resolve().parents[1])
    if prefix in (Path("/usr"), Path("/usr/local")) and program.is_relative_to(prefix):
        return Interpreter([str(program), *_FLAGS], [code])
    # A Python finds its modules beside its program, but may look for its shared library where it was installed.
    words = ["/usr/bin/env", f"LD_LIBRARY_PATH={_PREFIX}/lib", f"{_PREFIX}/bin/python", *_FLAGS]
    return Interpreter(words, [code, Mount(f"{_PREFIX}/bin/python", program), *_libraries(prefix)])


def _libraries(prefix: Path) -> Iterator[Mount]:
    """Yield no more of the prefix than Python needs, since it may be as much as ~/.local."""
    for name in sorted({"lib", sys.platlibdir}):
        if (prefix / name).is_dir():
            yield Mount(f"{_PREFIX}/{name}", prefix / name)
            if (prefix / (packages := f"{name}/python{sysconfig.get_python_version()}/site-packages")).is_dir():
                yield Mount(f"{_PREFIX}/{packages}", None)
