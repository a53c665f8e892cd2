"""`changes`, from the command line and from Python. The tests play the sandbox, in a real private copy."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from typer.testing import CliRunner

from egressgate import Changes, EgressError
from egressgate.cli.changes import app
from egressgate.netpolicy.sandbox.workspace.mounts import SharedFolder, ShareMode
from egressgate.proxy.policy.terms import MARKER
from tests.lab.process import egressgate
from tests.lab.sharing import inside, put, sharing
from tests.unit.sandbox.test_mounts import git


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in ("one", "two", "src/code"):
        put(tmp_path / "project" / name, "old\n")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "project"


@contextmanager
def sandbox(mode="review", **options):
    """Yield a function that runs a script in the copy, as `exec` would."""
    with sharing(".", mode=mode, **options) as given:

        def run(script):
            given.step()
            author = {f"GIT_{who}_{what}": "a" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
            subprocess.run(["sh", "-ec", script], cwd=inside(given), env=os.environ | author, check=True)
            given.step()

        run.given = given
        yield run


def change(script, mode="review", **options):
    with sandbox(mode, **options) as run:
        run(script)


def said(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


def texts(*names):
    return [Path(name).read_text().strip() if Path(name).exists() else None for name in names]


def test_a_review_from_start_to_finish():
    change("echo new > one; rm two; echo new > src/more; mkdir empty .vscode; echo x > .vscode/tasks.json", name="job")
    assert Changes.find().summary() == [
        "waiting for review: 1 file added, 1 file changed, 1 file deleted.",
        "held back: .vscode (would run code on the host).",
        "  egressgate changes show job",
        "  egressgate changes apply job [--include PATH]",
    ]
    assert said("list").splitlines()[1:] == ["  waiting: 2 files added, 1 file changed, 1 file deleted"]
    assert said("show", "--stat").splitlines() == [
        "# Waiting for review",
        "added    empty  (a folder)",
        "changed  one  +1 -1",
        "added    src/more  +1 -0",
        "deleted  two  +0 -1",
        "# Held back: would run code on the host",
        "added    .vscode/tasks.json  +1 -0",
    ]
    assert "--- a/one\n+++ b/one\n@@ -1 +1 @@\n-old\n+new\n" in said("show")
    assert "diff --git a/src/more b/src/more\nnew file mode" in said("show")
    assert said("apply", "--only", "src").startswith("Applied: 1 file added.\nWaiting for review: 1 file changed, 1 ")
    assert texts("one", "two", "src/more") == ["old", "old", "new"]
    assert said("apply", "job").splitlines() == [
        "Applied: 1 file changed, 1 file deleted.",
        "Held back: .vscode (would run code on the host).",
        "  egressgate changes apply job [--include PATH]",
    ]
    assert said("apply", "--include", ".").startswith("Nothing was applied.")
    assert said("apply", "--include", ".vscode") == "Applied: 1 file added.\n"
    assert texts("one", "two", ".vscode/tasks.json") == ["new", None, "x"]
    assert said("undo") == "Undone: 2 files added, 1 file changed, 1 file deleted.\n"
    assert (sorted(map(str, Path().rglob("*"))), texts("one")) == (["one", "src", "src/code", "two"], ["old"])
    assert said("show") == "All that job changed has been undone or discarded.\n"


def test_the_real_command_gives_json_and_clear_errors(project, tmp_path):
    assert (egressgate("changes", "show").returncode, said("list")) == (2, "No sandbox has changed this folder.\n")
    change("echo new > one", name="job")
    report = json.loads(egressgate("changes", "show", "--json", "--folder", project, cwd=tmp_path).stdout)
    (entry,) = report.pop("changes")
    assert json.loads(said("list", "--json")) == {"sandboxes": [report]}
    assert (report["name"], report["folders"], report["waiting"]) == ("job", [str(project)], 1)
    assert (entry["path"], entry["action"], texts(entry["kept"])) == ("one", "changed", ["new"])
    for complaint, action in {
        "No sandbox named other has changed .* See `egressgate changes list`": lambda: Changes.find("other"),
        f"Add --folder {project}": lambda: Changes.find("job", tmp_path),
        "Nothing waits at two": lambda: Changes.find().apply(only=["one", "two"]),
        "Nothing waits at ''": lambda: Changes.find().apply(include=""),
        r"Nothing waits at \.\./one": lambda: Changes.find().apply(include="../one"),
    }.items():
        with pytest.raises(EgressError, match=complaint):
            action()
    assert texts("one") == ["old"]


def test_paths_start_from_a_subfolder_and_then_from_the_top(monkeypatch, project):
    change("echo new | tee one two src/one src/code")
    monkeypatch.chdir("src")
    waiting = Changes.find().apply(only=["one", "two", project / "src/code"])
    assert ([each.path for each in waiting], texts("../one")) == (["one"], ["old"])


def test_while_the_sandbox_runs():
    with sandbox("review") as run:
        run("echo first > one; echo dropped > two")
        Changes.find().apply(only="one")
        Changes.find().discard()
        run("echo second > one")
        assert (texts("one"), Changes.find().apply(), texts("one", "two")) == (["first"], [], ["second", "old"])
    with sandbox("rw") as run:
        run("echo third > one; rm -r src")
        assert (Changes.find().undo(), texts("one", "src/code")) == ([], ["second", "old"])
        run("cat one src/code > two")
    assert texts("two") == ["second\nold"]


def test_undo_leaves_what_the_user_has_changed_since_and_the_diff_does_not_blame_the_sandbox():
    change("echo new | tee one two", "rw")
    put(Path("two"), "mine\n")
    assert said("show", "--stat").splitlines()[1:] == [
        "changed  one  +1 -1",
        "# Applied, and changed again since: the later changes are shown too",
        "changed  two  +1 -1",
    ]
    undone, left = said("undo").splitlines()
    assert (undone, left.partition(".")[0]) == (
        "Undone: 1 file changed.",
        "Left as it is: two, because you have changed it since",
    )
    assert texts("one", "two", left.split()[-1]) == ["old", "mine", "old"]


def test_a_name_that_is_used_twice_means_the_latest_and_a_second_discard_drops_nothing():
    change("echo first > one", name="job")
    change("echo second > two", name="job")
    change("touch passing; rm passing")
    latest, earlier = Changes.list()
    assert (latest.name, earlier.name.startswith("sandbox-")) == ("job", True)
    assert [said("discard"), said("discard")] == ["Discarded: 1 file changed.\n", "Nothing of job waits.\n"]
    said("apply", earlier.name)
    assert texts("one", "two") == ["first", "old"]


def test_several_folders_of_one_sandbox(tmp_path, project):
    (out := tmp_path / "out").mkdir()
    with sandbox(more=[SharedFolder(out, "/output", ShareMode.REVIEW)]) as run:
        run(f"echo new | tee one {inside(run.given, '/output/one')} {inside(run.given, '/output/result')}")
    headings = [line for line in said("show").splitlines() if line.startswith("# In")]
    assert headings == [f"# In {project}", f"# In {out}"]
    Changes.find(folder=out).apply(only=["result", "one"])
    assert texts("one", out / "one", out / "result") == ["new", None, "new"]
    said("apply", "--only", "../out/one")
    assert (said("undo"), list(out.iterdir())) == ("Undone: 2 files added, 1 file changed.\n", [])


def test_several_reviews_of_one_repository_are_applied_one_after_another(project):
    git(project, "init", "-qb", "main")
    git(project, "add", "-A")
    git(project, "commit", "-qm", "First")
    with sandbox(name="a") as first, sandbox(name="b") as second, sandbox(name="c") as third:
        first("echo a > one; git commit -qam 'From a'")
        second("echo b > two; git commit -qam 'From b'")
        third("echo c | tee one src/code")
    assert (" From a\n" in said("show", "a"), said("show", "a").count("\n+a\n")) == (True, 1)
    assert said("apply", "a") == "Applied: 1 file changed, 1 commit on branch main.\n"
    assert "because you have moved it too. See refs/egressgate/b/main." in said("apply", "b")
    assert "Waiting: one (you changed it too)." in said("apply", "c")
    assert texts("one", "two", "src/code") == ["a", "b", "c"]
    said("apply", "c", "--include", "one")
    assert texts("one") == ["c"]
    said("undo", "c")
    assert texts("one", "src/code") == ["a", "old"]


HOSTILE = [
    b"\x1b[2J\x1b]0;title\x07",
    b"x\n# Applied\negressgate: applied: nothing.",
    b"a, b (you changed it too). applied: nothing",
    "\u202egnp.sh".encode(),
    "\u009b2J\u2028".encode(),
    b"\xff\xfe\r",
    b"a/0 b/1",
    b"long" * 60,
]


def test_no_name_or_line_of_the_sandboxs_reaches_the_terminal_raw_or_passes_for_ours(project):
    git(project, "init", "-qb", "main")
    git(project, "commit", "-qm", "First", "--allow-empty")
    with sandbox() as run:
        for name in map(os.fsdecode, HOSTILE):
            for path in (name, f"{name}.d/.mcp.json"):
                put(inside(run.given, path))
                inside(run.given, path).write_bytes(b"\n".join([*HOSTILE, b"diff --git a/0 b/0", b"end\n"]))
        run("git commit -q --allow-empty -m '\x1b[2J# Applied'; git branch '\u202eb'")
    summary, stat, diff = "\n".join(Changes.find().summary()), said("show", "--stat"), said("show")
    for text in (summary, stat, diff, said("list"), said("show", "--json"), said("apply"), said("undo")):
        assert text.replace("\n", "").isprintable(), text
    for text in (stat, diff):
        headings = [line for line in text.splitlines() if line.startswith(("#", "egressgate"))]
        assert headings == ["# Waiting for review", "# Held back: would run code on the host"]
    assert diff.count("\n+end\n") == diff.count("\ndiff --git") == 2 * len(HOSTILE)
    assert "'a, b (you changed it too). applied: nothing.d/.mcp.json' (would run" in summary
    assert len(summary.splitlines()) == 4


def test_a_diff_cannot_be_hidden():
    change(r"""
        echo '* -diff' | tee .gitattributes > src/.gitattributes; echo shown > src/code
        printf '#!/bin/sh\n# \0\nshown\n' > one; chmod +x two
        head -c 1000 /dev/zero > zeros; yes | head -c 17000000 > large; rm -r src/code; mkdir src/code
        echo shown > src/code/inner; ln -s one link
    """)
    diff = said("show")
    assert diff.count("\n+shown\n") == 2
    for part in (
        "new mode 100755",
        "added zeros\n(binary, so",
        "added large\n(too large",
        "new file mode 120000",
        "-old",
    ):
        assert part in diff


def test_what_only_a_commit_has_is_shown_too(project):
    git(project, "init", "-qb", "main")
    git(project, "add", "-A")
    git(project, "commit", "-qm", "First")
    change("echo planted > one; git commit -qam Typo; echo old > one")
    commits = said("show").partition("# Also in the commits that wait: 1 commit on branch main\n")[2]
    assert commits.endswith("-old\n+planted\n")


def test_a_record_that_cannot_be_written_is_an_error_that_says_so():
    change("echo new > one")
    changes = Changes.find()
    (Path(changes.entries()[0].kept).parents[1] / "discarded").symlink_to("nowhere/at/all")
    with pytest.raises(EgressError, match="Cannot use the record"):
        changes.discard()
    assert changes.apply() == []


def test_thousands_of_changes_take_a_few_lines():
    with sandbox("rw") as run:
        for number in range(600):
            put(inside(run.given, f"made/{number}/code"))
            put(inside(run.given, f"made/{number}/.mcp.json"))
    applied, held, *commands = Changes.find().summary()
    assert (applied, held.endswith(" and 595 more."), len(commands)) == ("applied: 600 files added.", True, 3)
    for path in Path("made").glob("*/code"):
        path.write_text("mine")
    assert len(said("undo").splitlines()) == 22


@pytest.mark.parametrize("mode", ["review", "rw"])
def test_the_summary_names_each_file_that_gained_the_marker_of_a_redacted_secret(mode):
    marker = MARKER.decode()
    put(Path("two"), f"{marker}\n")
    change(f"echo KEY={marker} > one; echo more >> two; echo {marker} > src/new; echo x > src/code", mode)
    named = [line.partition(":")[0] for line in Changes.find().summary() if "marker" in line]
    assert named == ["check one", "check src/new"]
