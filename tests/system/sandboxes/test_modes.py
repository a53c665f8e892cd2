"""The four ways to share a folder, and what is left out of it, in real sandboxes."""

import json
from pathlib import Path

import pytest

from egressgate import EgressError
from tests.lab.needs import need_programs

GIT = "git -c user.name=A -c user.email=a@a.example"
MODES = ("ro", "rw", "review", "direct")


def prepare(place, script):
    result = place.run("sh", "-ec", script)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("mode", "reached", "applied"), [("ro", 0, 0), ("rw", 3, 3), ("review", 0, 3), ("direct", 3, 3)]
)
def test_a_mode_means_the_same_for_every_flag(place, mode, reached, applied):
    def changed():
        return sum(Path(name, "file").read_text() == "new\n" for name in ("work", "data", "out"))

    prepare(place, "mkdir work data out; echo old | tee work/file data/file out/file")
    flags = (f"--workspace=work:{mode}", f"--mount=data:/data:{mode}", f"--output=out:{mode}")
    script = "cat file /data/file /output/file; for f in file /data/file /output/file; do echo new >$f; done"
    result = place.egressgate("run", *flags, "--", "sh", "-c", script)
    assert (result.stdout, result.returncode == 0, changed()) == ("old\n" * 3, mode != "ro", reached), result.stderr
    if mode in ("ro", "direct"):
        assert ("egressgate changes" in result.stderr, place.egressgate("changes", "undo").returncode) == (False, 2)
        return
    assert f"egressgate: {'applied' if reached else 'waiting for review'}: 3 files changed.\n" in result.stderr
    place.ok("changes", "apply")
    assert changed() == applied
    assert (place.ok("changes", "undo"), changed()) == ("Undone: 3 files changed.\n", 0)


@pytest.mark.parametrize("mode", MODES)
def test_the_modes_and_hiding_from_python(place, mode):
    prepare(place, "mkdir -p work data/private; echo old >work/file; echo secret | tee data/key data/private/key")
    hide = ["/data/key", "private"]
    sandbox = place.sandbox(workspace="work", workspace_mode=mode, mounts=f"data:/data:{mode}", hide=hide)
    result = sandbox.run(["sh", "-c", "cat file /data/key /data/private/key; echo new >file; rm -rf /data/*"])
    assert (result.stdout, Path("work/file").read_text()) == ("old\n", "new\n" if mode in ("rw", "direct") else "old\n")
    states = [(each.path, each.state) for each in result.changes.entries()] if result.changes else None
    assert states == {"rw": [("file", "applied")], "review": [("file", "waiting")]}.get(mode)
    assert Path("data/key").read_text() == Path("data/private/key").read_text() == "secret\n"


def test_credentials_are_left_out_and_named_before_the_command_speaks(place):
    need_programs("git")
    files = ".env .env.test .env.local.example app/.env.local node_modules/lib/test/.env node_modules/lib/id_rsa"
    prepare(place, f"mkdir -p app node_modules/lib/test; for f in {files}; do echo $f >$f; done")
    prepare(place, f"git init -q; git add .env; {GIT} commit -qm First")
    script = f"echo started >&2; cat {files} 2>/dev/null; git status --short --untracked-files=no"
    result = place.egressgate("run", "--workspace=.:rw", "--harmless=.env.test", "--", "sh", "-c", script)
    assert result.stdout.split() == [name for name in files.split() if name not in (".env", "app/.env.local")]
    assert result.stderr.splitlines()[-3:] == [
        "egressgate: left out: .env (a credential), app/.env.local (a credential). "
        "To let in one that holds no secret, add --harmless PATH.",
        "egressgate: git tracks .env, so the sandbox can still read that from the history.",
        "started",
    ]
    assert (Path(".env").exists(), json.loads(place.ok("changes", "list", "--json"))) == (True, {"sandboxes": []})


def test_python_is_warned_of_what_is_left_out_and_of_a_larger_repository(place):
    need_programs("git")
    prepare(place, "git init -q; mkdir -p apps/web; touch apps/web/.env")
    sandbox = place.sandbox(workspace="apps/web", writable_workspace=True)
    with sandbox.start() as box:
        left_out, part = box.warnings[-2:]
    assert left_out.startswith("left out: .env (a credential).")
    assert part.endswith(f"repository {place.folder}. To use git, make that the workspace, and `cd apps/web` inside.")
    assert sandbox.run(["true"]).warning.splitlines()[-2:] == [left_out, part]


def test_a_reader_does_not_get_a_state_folder_that_the_user_makes_anew(place):
    prepare(place, "mkdir .egressgate; echo old >.egressgate/admin-token")
    with place.sandbox(workspace=".").start() as box:
        prepare(place, "rm -r .egressgate; mkdir .egressgate; echo token >.egressgate/admin-token; echo new >code")
        assert box.exec(["cat", "code", ".egressgate/admin-token"]).stdout == "new\n"


def test_direct_keeps_git_and_what_is_hidden_in_their_places(place):
    need_programs("git")
    prepare(place, "git init -q; git init -q deep/inner; mkdir conf private; echo secret | tee conf/key private/key")
    attempts = ["cat private/key", "touch private/x", "touch .git/x", "touch deep/inner/.git/x", "mv deep moved"]
    attempts += ["mv conf moved", "touch deep/inner/x"]
    script = "".join(f"{each} 2>/dev/null && echo {each};" for each in attempts)
    said = place.ok("run", "--workspace=.:direct", "--hide=conf/key", "--hide=private", "--", "sh", "-c", script)
    assert said == "touch deep/inner/x\n"


def test_direct_is_refused_for_what_governs_and_for_credentials(place):
    prepare(place, "mkdir keys; touch keys/.env")
    for settings, complaint in (
        ({"workspace": place.policy.parent, "workspace_mode": "direct"}, "its own limits. Use :rw"),
        ({"workspace": place.policy.parent, "workspace_mode": "direct", "hide": ".egressgate"}, "its own limits"),
        ({"mounts": "keys:/keys:direct"}, r"\.env \(a credential\). Use :rw"),
        ({"output": "keys:direct"}, r"\.env \(a credential\). Use :rw"),
        ({"workspace": "keys:wr"}, "A mode is one of"),
    ):
        with pytest.raises(EgressError, match=complaint):
            place.sandbox(**settings).run(["true"])
