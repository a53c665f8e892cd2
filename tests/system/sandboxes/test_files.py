"""Files into and out of a sandbox. `tests/unit/sandbox/test_archives.py` has the archives that tar would not make."""

import os
import stat
from pathlib import Path

import pytest

from egressgate import EgressError, TooLarge


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def test_a_file_goes_in_and_comes_out_unchanged(box):
    for name, data in (("new/folder/-n a'me\n$(id)", os.urandom(3 * 2**20)), ("/tmp/empty", b"")):
        box.write_file(name, data)
        assert box.read_file(name) == data
    box.write_file("/tmp/empty", "é\r\n")
    assert box.read_file(Path("/tmp/empty")) == b"\xc3\xa9\r\n"


def test_errors_are_the_usual_ones(box):
    box.exec(["sh", "-c", "echo >locked; chmod 0 locked; echo >file; python3 -c 'import os; os.mkfifo(\"pipe\")'"])
    for path, error in {
        "missing: Permission denied": FileNotFoundError,
        "/tmp": IsADirectoryError,
        "locked": PermissionError,
        "file/below": NotADirectoryError,
        "pipe": OSError,
        "/dev/zero": OSError,
    }.items():
        with pytest.raises(error):
            box.read_file(path)
    for path, error in {
        "/etc/new": PermissionError,
        "locked": PermissionError,
        "/tmp": IsADirectoryError,
        "file/below": NotADirectoryError,
        "pipe": OSError,
    }.items():
        with pytest.raises(error):
            box.write_file(path, bytes(2**21))
    with pytest.raises(FileNotFoundError):
        box.copy_out("missing", "out")
    with pytest.raises(FileNotFoundError):
        box.copy_in("missing", "in")
    assert tree(".") == []


def test_what_is_over_the_limit_is_refused_and_nothing_is_kept(box):
    box.write_file("big/file", bytes(5000))
    assert len(box.read_file("big/file", limit=5000)) == 5000
    with pytest.raises(TooLarge, match=r"big/file is larger than the limit of 4\.9 KiB"):
        box.read_file("big/file", limit=4999)
    box.exec(["python3", "-c", "open('big/sparse', 'w').truncate(2**40)"])
    for too_much in (lambda: box.copy_out("big", "out"), lambda: box.copy_out("big/file", "out", limit="4KiB")):
        with pytest.raises(TooLarge):
            too_much()
    assert tree(".") == []


def test_a_folder_goes_in_and_comes_out(box):
    Path("project/src/empty").mkdir(parents=True)
    Path("project/src/é x.py").write_text("text")
    Path("project/run.sh").write_text("#!/bin/sh\ncat link")
    Path("project/run.sh").chmod(0o755)
    Path("project/link").symlink_to("src/é x.py")
    box.copy_in("project", "work/project")
    box.copy_in("project/run.sh", "work")
    assert box.exec(["../run.sh"], cwd="work/project").stdout == "text"
    assert box.copy_out("work/project", "deep/back") == []
    assert tree("deep/back") == tree("project")
    assert (Path("deep/back/link").readlink(), os.access("deep/back/run.sh", os.X_OK)) == (Path("src/é x.py"), True)
    box.copy_out("work/run.sh", "deep")
    assert Path("deep/run.sh").read_text() == "#!/bin/sh\ncat link"
    with pytest.raises(FileExistsError):
        box.copy_out("work/project", "deep/back")


def test_a_link_in_what_goes_in_brings_nothing_of_the_hosts(box):
    Path("private").write_text("the host's")
    Path("given").mkdir()
    Path("given/link").symlink_to(Path("private").absolute())
    box.copy_in("given", "given")
    with pytest.raises(FileNotFoundError):
        box.read_file("given/link")


def test_what_comes_out_is_only_plain_files_and_links_that_stay_inside(box):
    script = """
        mkdir hostile; cd hostile; cp /bin/sh suid; chmod 6777 suid; ln suid twin
        ln -s /etc/passwd absolute; ln -s ../up up; ln -s . here; ln -s here/.. round
        python3 -c 'import os; os.mkfifo("pipe")'
    """
    assert box.exec(["sh", "-ec", script]).exit_code == 0
    assert sorted(box.copy_out("hostile", "out")) == ["absolute", "pipe", "round", "up"]
    assert sorted(path.name for path in Path("out").iterdir()) == ["here", "suid", "twin"]
    assert Path("out/suid").stat().st_mode & (stat.S_ISUID | stat.S_ISGID | stat.S_IWOTH) == 0
    with pytest.raises(EgressError, match="never followed"):
        box.copy_out("hostile/absolute", "passwd")


def test_a_link_that_the_sandbox_put_in_the_targets_way_is_not_followed(place):
    Path("victim").mkdir()
    with place.sandbox(output="out:direct").start() as box:
        box.exec(["sh", "-c", f"ln -s {place.folder}/victim /output/to; ln -s ../victim/new /output/file; echo >data"])
        for target in ("out/to", "out/to/data", "out/to/more/data", "out/file"):
            with pytest.raises(EgressError, match="link"):
                box.copy_out("data", target)
        Path("mine").symlink_to("out")
        box.copy_out("data", "mine/data")
    assert (tree("victim"), Path("out/data").read_text()) == ([], "\n")


def test_a_further_folder_is_read_only_unless_it_is_said_to_be_writable(place):
    place.run("sh", "-c", "mkdir data cache keys; echo given >data/file; touch keys/id_rsa")
    script = "cat /data/file; touch /data/new; touch /srv/cache/new"
    assert place.ok("run", "--mount", "data:/data", "--mount", "cache:/srv/cache:rw", "sh", "-c", script) == "given\n"
    assert (tree("data"), tree("cache")) == (["file"], ["new"])
    for mount, complaint in (("keys:/keys:direct", "a credential"), (f"{place.state}:/state", "state folder")):
        with pytest.raises(EgressError, match=complaint):
            place.sandbox(mounts=mount).run(["id"])


def test_settings_as_people_write_them(place):
    place.run("sh", "-c", "echo text >job.sh; echo j >j")
    assert place.sandbox(workspace=".", timeout="2m", hide="job.sh").run(["cat", "job.sh", "j"]).stdout == "j\n"
