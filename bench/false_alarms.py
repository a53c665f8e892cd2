"""`python -m bench.false_alarms FOLDER...`: scan the source and JSON files there, and name each one that is flagged."""

import sys
from collections.abc import Iterator
from pathlib import Path

from egressgate.proxy.content.secret_scan import Search, well_known
from egressgate.proxy.policy.scanning import SecretKind

_SUFFIXES = frozenset(
    [
        ".py",
        ".pyi",
        ".js",
        ".mjs",
        ".ts",
        ".go",
        ".rs",
        ".java",
        ".c",
        ".h",
        ".sh",
        ".md",
        ".rst",
        ".json",
        ".yaml",
        ".yml",
        ".toml",
        ".html",
    ]
)


def main(folders: list[str]) -> None:
    count = size = flagged = 0
    for path in _files(folders):
        found: set[SecretKind] = set()
        search = Search([well_known()], (), found.add)
        for _ in search.feed(data := path.read_bytes()):
            pass
        search.finish()
        count, size, flagged = count + 1, size + len(data), flagged + bool(found)
        if found:
            print(", ".join(sorted(found)), path)
    print(f"{flagged} of {count:,} files were flagged, in {size / 10**6:,.0f} MB.")


def _files(folders: list[str]) -> Iterator[Path]:
    paths = (path for folder in folders for path in sorted(Path(folder).resolve().rglob("*")))
    return (path for path in paths if path.suffix in _SUFFIXES and path.is_file() and not path.is_symlink())


if __name__ == "__main__":
    main(sys.argv[1:])
