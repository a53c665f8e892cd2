"""Archives that a sandbox's own `tar`, which may be anything, could send."""

import io
import os
import stat
import tarfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egressgate import EgressError, TooLarge
from egressgate.netpolicy.sandbox.archives import ENTRY_COST, MAX_DEPTH, unpack


def entry(name, kind=tarfile.REGTYPE, link="", data=b"", **more):
    made = tarfile.TarInfo(name)
    made.type, made.linkname, made.size = kind, link, len(data)
    for attribute, value in more.items():
        setattr(made, attribute, value)
    return made.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512)


def folder(name):
    return entry(name, tarfile.DIRTYPE)


def symlink(name, to):
    return entry(name, tarfile.SYMTYPE, to)


def archive(*entries):
    return b"".join([folder("."), *entries, bytes(1024)])


def extract(data, target="out", limit=2**20, writable=(), confirm=lambda: None):
    return unpack(io.BytesIO(data), "/workspace/x", Path(target), limit, writable, confirm)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "data",
    [
        archive(entry("../escaped")),
        archive(folder("a"), entry("a/../../escaped")),
        archive(entry("/tmp/absolute")),
        archive(symlink("link", "."), entry("link/through")),
        archive(symlink("link", "file"), entry("link")),
        archive(entry("twice"), entry("twice")),
        archive(entry("no/folder")),
        archive(entry("x" * 300)),
        archive(entry("hard", tarfile.LNKTYPE, "../../victim")),
        archive(*(folder("/".join("d" * depth)) for depth in range(1, MAX_DEPTH + 2))),
        archive(entry("file", pax_headers={"comment": "x" * 2**21})),
        archive(entry("file", pax_headers={"size": "-512"})),
        archive(entry("file", pax_headers={"path": "a\0b"})),
        archive(entry("file", data=bytes(2000)))[:1500],
        archive(entry("one"), entry("two"))[:1024],
        archive() + bytes(2**21),
        b"\x1f\x8b" + bytes(2000),
        archive(entry("one"), b"x" * 512, entry("two")),
        b"",
        symlink("x", "/etc/passwd") + bytes(1024),
    ],
    ids=range(20),
)
def test_an_archive_that_tar_would_not_make_is_refused_whole(data):
    with pytest.raises(EgressError):
        extract(data)
    assert os.listdir() == []  # noqa: PTH208


def test_devices_and_links_that_lead_out_are_left_out_and_modes_are_plain():
    left_out = extract(
        archive(
            entry("device", tarfile.CHRTYPE, devmajor=1, devminor=1),
            entry("disk", tarfile.BLKTYPE),
            entry("suid", mode=0o6777),
            entry("open", tarfile.DIRTYPE, mode=0o3777),
            symlink("open/up", "../suid"),
            entry("moved", tarfile.LNKTYPE, "open/up"),
            symlink("open/out", "../.."),
        )
    )
    assert left_out == ["device", "disk", "moved", "open/out"]
    modes = {path.name: path.stat().st_mode for path in Path("out").rglob("*")}
    assert modes.keys() == {"suid", "open", "up"}
    assert not any(mode & (stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX) for mode in modes.values())


def test_the_limit_bounds_bytes_and_the_number_of_files():
    three = archive(*map(entry, "abc"))
    extract(three, "fits", limit=3 * ENTRY_COST)
    for data in (three, archive(entry("claims", size=2**40))):
        with pytest.raises(TooLarge):
            extract(data, limit=3 * ENTRY_COST - 1)
    assert [path.name for path in Path().iterdir()] == ["fits"]


def test_nothing_is_kept_or_replaced_if_the_sender_failed():
    def fail():
        raise PermissionError

    Path("out").write_text("before")
    with pytest.raises(PermissionError):
        extract(entry("x", data=b"after") + bytes(1024), confirm=fail)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out": "before"}


def test_an_empty_working_folder_is_filled_in_place():
    extract(archive(entry("file")), ".")
    assert [path.name for path in Path().iterdir()] == ["file"]


def test_a_folder_that_the_sandbox_swaps_for_a_link_meanwhile_is_not_followed(tmp_path):
    class Swapping(io.BytesIO):
        def read(self, size):
            for made in Path().glob(".egressgate-copy-*/copy/sub"):
                if not made.is_symlink():
                    made.rmdir()
                    made.symlink_to(tmp_path / "victim")
            return super().read(size)

    Path("victim").mkdir()
    data = archive(folder("sub"), entry("padding", data=bytes(2**18)), entry("sub/planted"))
    with pytest.raises(EgressError):
        unpack(Swapping(data), "/x", Path("out"), 2**20, [tmp_path], lambda: None)
    assert list(Path("victim").iterdir()) == []


paths = st.lists(st.sampled_from(["a", "b", "..", "."]), min_size=1, max_size=4).map("/".join)


@settings(max_examples=150)
@given(links=st.dictionaries(st.sampled_from(["a", "b", "d/a", "d/b"]), paths))
def test_no_chain_of_links_leads_out_of_the_copy(tmp_path_factory, links):
    out = tmp_path_factory.mktemp("links") / "out"
    extract(archive(folder("d"), *(symlink(name, to) for name, to in links.items())), out)
    assert all(Path(os.path.realpath(out / name)).is_relative_to(out) for name in links)
