"""Each way to lay out a repository works in a private copy, and git on the host runs nothing that one names."""

import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from egressgate import EgressError
from egressgate.netpolicy.sandbox.workspace.git_moves import Why
from tests.lab.needs import need_programs, need_root
from tests.lab.repository import Project, empty, user  # noqa: F401

pytestmark = pytest.mark.slow

# ruff: noqa: F811 - The fixtures are imported.

ORIGIN = """
git init -q; git config uploadpack.allowFilter true
save first; save far/away; git switch -qc side; save aside; save far/more; git switch -q main; save near/by"""
CLONE = "git clone -q file://$PWD/../origin ."
LAYOUTS = {
    "plain": CLONE,
    "shallow": f"{CLONE} --depth 2 --no-single-branch",
    "partial": f"{CLONE} --filter=blob:none --sparse; git switch -q side; git switch -q main",
    "shared": "git clone -q --shared ../origin .",
    "linked objects": f"{CLONE}; mv .git/objects ../objects; ln -s ../../objects .git/objects",
    "split index": f"{CLONE} -c core.splitIndex=true; git update-index --split-index",
    "sparse index": f"{CLONE}; git sparse-checkout set --sparse-index near",
    "worktree": "git -C ../origin switch -q --detach; git -C ../origin worktree add -q ../project main",
    "sha256": ORIGIN.replace("init -q", "init -q --object-format=sha256"),
    "reftable": ORIGIN.replace("init -q", "init -q --ref-format=reftable"),
}


@pytest.fixture
def chosen_git(which, monkeypatch):
    """Use the first git on the PATH, or the system's, which may be older."""
    if which == "system":
        monkeypatch.setenv("PATH", f"/usr/bin:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("layout", "which"),
    [*((each, "first") for each in LAYOUTS), *((each, "system") for each in ("partial", "shared", "split index"))],
)
def test_commits_and_switches_go_both_ways_and_are_undone(empty, layout, chosen_git):
    if layout == "reftable" and "ref-format" not in empty("git init -h || true"):
        pytest.skip("this git is too old for reftables")
    empty.beside("origin")(ORIGIN)
    empty(f"{LAYOUTS[layout]}; git branch side origin/side 2> /dev/null || true")
    look = "git status -s; git branch --show-current; log; ls"
    with empty.sandbox() as box:
        empty("save ours")
        before = empty.state()
        assert box(f"save theirs; {look}") == empty(look)
        assert box(f"git switch -q side; save more; {look}") == empty(look)
    assert not empty.changes().undo()
    assert empty.state() == before
    assert empty.run(f"git fsck --no-dangling; {look}") == empty(look)


def test_a_shared_clone_gets_only_what_it_uses_of_its_lender(empty):
    lender = empty.beside("origin")
    lender(ORIGIN)
    empty(LAYOUTS["shared"])
    private = lender("echo private | git hash-object -w --stdin")
    with empty.sandbox() as box:
        lender("save later")
        empty("git pull -q")
        assert box(f"git fsck; git show HEAD:later; git cat-file -e {private} || echo absent") == "later\nabsent"


def test_a_git_file_alone_leads_to_nobodys_history(user):
    stranger = user.beside("stranger")
    stranger("echo gitdir: ../project/.git > .git")
    with stranger.sandbox() as box:
        assert not (box.copy / ".git").exists()
        assert "Git will not work" in box.given.warnings[0]


@pytest.mark.parametrize("hooks", ["ln -s ../../hooks/pre-commit .git/hooks", "rm -r .git/hooks; ln -s ../hooks .git"])
def test_the_users_hooks_run_inside(user, hooks):
    user(f"put hooks/pre-commit 'echo checked'; chmod +x hooks/pre-commit; {hooks}")
    assert user.run("save a 2>&1") == "checked"


def test_a_long_history_comes_out_as_one_pack(user):
    user.run("for n in $(seq 100); do git commit -q --allow-empty -m $n; done")
    assert user("git fsck; git rev-list --count HEAD; ls .git/objects/pack/*.pack | wc -l") == "101\n1"


def test_a_first_commit_on_an_unborn_branch_is_undone(empty):
    before = empty("git init -q; put a; git status -sb")
    empty.run("git add a; git commit -qm a")
    assert empty("log; git status -s") == "a"
    assert not empty.changes().undo()
    assert empty("git status -sb") == before


def test_a_submodule_and_a_worktree_in_the_folder_go_both_ways(user):
    user.beside("library")("git init -q; save code")
    user(
        "git submodule -q add ../library lib; git commit -qm lib; git worktree add -q tree; put .git/info/exclude tree"
    )
    look = "for each in . lib tree; do (cd $each; git status -sb; log); done; git submodule status"
    with user.sandbox() as box:
        user("cd lib; save ours; cd ../tree; save ours")
        before = user(look)
        assert box(f"(cd lib; save a; cd ../tree; save b); git commit -qam newer; {look}") == user(look)
    assert not user.changes().undo()
    assert user(look) == before
    Project(user / "lib").run("save alone")
    assert user("cd lib; log; git status -s") == "alone ours code"


def test_a_submodule_is_initialised_inside(empty):
    empty.beside("library")("git init -q; save code")
    empty.beside("origin")("git init -q; git submodule -q add $PWD/../library lib; git commit -qm lib")
    empty(CLONE)
    empty.run("git submodule -q update --init")
    assert empty("git status -s; cd lib; git status -s; log; cat code") == "code\ncode"
    assert empty.run("git submodule -q update --init; git status -s; cd lib; log") == "code"


def test_repositories_worktrees_and_submodules_made_inside_are_rebuilt_and_undone(user):
    library = user.beside("library")
    library("git init -q; save code; save more")
    before = user.state()
    user.run(
        f"""
        git worktree add -q tree; (cd tree; save b); git clone -q --depth 1 file://{library.folder} clone
        git submodule -q add {library.folder} lib; git commit -qm lib
        git init -q --object-format=sha256 new; cd new; save a; git config alias.mine status; put .git/hooks/pre-commit
        """
    )
    assert user.waiting().keys() == {".gitmodules", "main"}
    assert not user.changes().apply(include=".gitmodules")
    look = "for each in tree clone lib new; do (cd $each; git fsck; git status -s; log; git remote); done"
    assert user(look) == "b first\nmore\norigin\nmore code\norigin\na"
    assert user("cd new; git config alias.mine || ls .git/hooks || true") == ""
    assert not user.changes().undo()
    assert (user.state(), user("ls -A")) == (before, ".git\nfirst")


def test_a_repository_that_the_sandbox_made_goes_with_it_unless_the_user_has_worked_there(user):
    with user.sandbox() as box:
        box("for each in unused used; do git init -q $each; (cd $each; save a); done; git worktree add -q tree")
        user("cd used; save mine")
        box("rm -rf unused used; git worktree remove tree")
    assert (user("ls; git worktree list | wc -l; cd used; log"), user.waiting()) == (
        "first\nused\n1\nmine a",
        {"used": Why.USED_SINCE},
    )


def test_large_files_go_both_ways_and_a_forged_one_does_not(user):
    need_programs("git-lfs")
    user("git lfs install; git lfs track '*.bin'; git add -A; save old.bin")
    forged = f".git/lfs/objects/aa/aa/{'a' * 64}"
    with user.sandbox() as box:
        user("save ours.bin")
        assert box(f"git lfs fsck > /dev/null; git status -s; put {forged}; save theirs.bin") == ""
    assert user("rm *.bin; git checkout -q .; cat *.bin") == "old.bin\nours.bin\ntheirs.bin"
    assert not (user / forged).exists()


def test_no_credential_is_in_the_copys_git_folder(user):
    secret = secrets.token_hex()
    user(
        f"""
        git remote add origin https://ada:{secret}@git.example/a; git remote add ssh ssh://git@git.example/a
        git remote add query 'https://git.example/a?private_token={secret}'
        git config remote.origin.pushurl https://{secret}@git.example/a
        git config 'url.https://{secret}@git.example/.insteadOf' https://git.example/
        for key in http.https://git.example/.extraHeader credential.helper github.token sendemail.smtpPass hub.oauth \\
            http.proxy; do git config $key ada:{secret}@proxy.example; done
        git config --global credential.helper {secret}; git config commit.gpgSign true
        git update-ref -m 'pull https://ada:{secret}@git.example/a' HEAD $(git commit-tree -m b -p HEAD HEAD^{{tree}})
        """
    )
    said = user.run(f"grep -rl {secret} .git || save a; git remote get-url origin; git remote get-url ssh")
    assert said == "https://git.example/a\nssh://git@git.example/a"


def test_tracked_files_that_are_left_out_are_not_taken_for_deleted(user):
    user("save .env KEY=1; save private/notes; git update-index --split-index")
    with user.sandbox(hidden=["private"]) as box:
        assert box("ls -A; git status -s; put a; git add -A; git commit -qm a") == ".git\nfirst"
        user("save .env KEY=2")
        assert box("git status -s; git stash -q; git reset -q --hard; git commit -qam b --allow-empty") == ""
    assert user("git status -s; git ls-files -t") == "H .env\nH a\nH first\nH private/notes"


@pytest.mark.parametrize("which", ["first", "system"])
def test_git_on_the_host_runs_no_program_that_the_repository_names(empty, chosen_git, tmp_path):
    empty.beside("origin")(ORIGIN)
    program, marker = tmp_path / "program", tmp_path / "ran"
    program.write_text(f'#!/bin/sh\necho "$0 $*" >> {marker}\n')
    program.chmod(0o755)
    empty(f"{LAYOUTS['partial']}; save .env; put .git/info/attributes '* filter=x diff=x merge=x'")
    with empty.sandbox() as box:
        box("git config alias.own status")  # It keeps these settings, so only the host's git has the ones below.
        empty(
            f"""
            for key in core.fsmonitor core.pager core.sshCommand core.alternateRefsCommand diff.external gpg.program \\
                filter.x.clean filter.x.smudge filter.x.process diff.x.textconv diff.x.command remote.origin.uploadpack
            do git config $key {program}; done
            git config submodule.recurse true; git config log.showSignature true
            for hook in reference-transaction post-index-change post-checkout; do ln -s {program} .git/hooks/$hook; done
            """
        )
        box("save a; git switch -q side; save b")
        assert "+b" in empty.changes().diff()
    assert empty("cat .git/HEAD") == "ref: refs/heads/side"
    assert not empty.changes().undo()
    assert not marker.exists()
    empty("git status || true")
    assert marker.exists()


def test_a_host_without_git_shares_a_plain_folder_and_refuses_a_repository(user, monkeypatch):
    plain = user.beside("plain")
    monkeypatch.setenv("PATH", str(plain.folder))
    with plain.sandbox() as box:
        (box.copy / "new").touch()
        shutil.copytree(user / ".git", box.copy / ".git")
    assert [each.name for each in plain.folder.iterdir()] == ["new"]
    assert "git is not installed" in plain.waiting()[""]
    with pytest.raises(EgressError, match="git is not installed"), user.sandbox():
        pass


@pytest.mark.parametrize("above", [0o755, 0o700], ids=["open", "below a folder of root's"])
def test_what_root_writes_in_a_users_repository_is_the_users(empty, above, cleanup):
    need_root()
    parent = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    parent.chmod(above)
    theirs = Project(parent / "project").beside("project")
    theirs("git init -q; save first; chown -R 4321:4321 .")
    theirs.run("git switch -qc new/one; save a; git worktree add -q tree; git init -q new; cd new; save b")
    assert theirs.waiting() == {}
    assert theirs("find . ! -user 4321; log; cd new; log") == "a first\nb"


def test_a_later_start_runs_git_only_a_few_times(user, monkeypatch):
    user.run("true")
    calls, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda words, **more: calls.append(words) or run(words, **more))
    with user.sandbox() as box:
        box.step()
    assert len(calls) <= 3, calls
