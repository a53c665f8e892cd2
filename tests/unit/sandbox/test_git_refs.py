"""Branches, tags and HEAD between a private copy and the user's repository."""

import subprocess

import pytest

from egressgate import EgressError
from egressgate.netpolicy.sandbox.workspace import git_writes
from egressgate.netpolicy.sandbox.workspace.filter import HoldReason
from egressgate.netpolicy.sandbox.workspace.git_moves import Why
from tests.lab.repository import empty, shell, user  # noqa: F401
from tests.lab.waiting import eventually

# ruff: noqa: F811 - The fixtures are imported.

CONFLICT = "git switch -qc side; save first theirs; git switch -q main; save first ours"


@pytest.mark.parametrize("mode", ["rw", "review"])
@pytest.mark.parametrize(
    "script",
    [
        "save a; save b",
        "git reset -q --hard HEAD~",
        "put second better; git commit -qa --amend -m better",
        "git rebase -q side",
        "git merge -q --no-edit side",
        "git switch -q side; save a",
        "git switch -qc new/one; save a; git tag light; git tag -am note v2",
        "git switch -q --detach side; save a",
    ],
)
def test_the_user_gets_what_the_sandbox_has_and_can_undo_it(user, script, mode):
    user("git switch -qc side; save aside; git switch -q main; save second")
    before, look = user.state(), "git status -sb; git rev-parse HEAD; git for-each-ref refs/heads refs/tags; ls"
    inside = user.run(f"{script}; {look}", mode)
    if mode == "review":
        assert user.state() == before
        user.changes().apply()
    assert (user(look), user.waiting(), user("git for-each-ref refs/egressgate")) == (inside, {}, "")
    assert not user.changes().undo()
    assert user.state() == before


def test_a_rewrite_is_reported_and_the_old_tip_is_kept(user):
    old = user("save second; git rev-parse HEAD")
    user.run("git commit -q --amend -m better")
    assert [(each.action, each.commits) for each in user.changes().entries()] == [("rewritten", 1)]
    assert user("git for-each-ref --format='%(objectname)' refs/egressgate-undo") == old


def test_the_users_commits_switches_staging_and_settings_show_inside(user):
    look = "git status -sb; log; git for-each-ref; git config --local --get-regexp remote || true"
    with user.sandbox() as box:
        box("put mine; git add mine; rm mine")
        for script in (
            "put a; git add a",
            "git commit -qm a; git tag v1",
            "git switch -qc side; save b; git remote add origin https://git.example/a",
            "git commit -q --amend -m better; git tag -d v1; git branch -qD main",
            "git switch -q --detach HEAD~",
        ):
            user(script)
            assert box(look) == user(look)


def test_commits_on_both_sides_wait_until_the_sandbox_catches_up(user):
    with user.sandbox("rw") as box:
        with box.given.copies[0]._lock:
            shell(box.copy, "save theirs")
            user("save ours")
        assert box("log egressgate/user/main; log") == "ours first\ntheirs first"
        assert (user("log; log egressgate/job/main"), user.waiting()) == (
            "ours first\ntheirs first",
            {"main": Why.MOVED},
        )
        box("git add -A; git commit -qm same; git rebase -q egressgate/user/main")
        assert user("log; git status -s; git for-each-ref refs/egressgate") == "theirs ours first"
        assert box("git for-each-ref refs/egressgate") == ""
    assert not user.changes().undo()
    assert user("log; git status -s") == "ours first"


def test_reviews_are_applied_in_turn_and_the_second_can_be_merged(user):
    with user.sandbox("review", "one") as one, user.sandbox("review", "two") as two:
        one("save a; git branch of-one")
        two("save b; git branch of-two")
    assert "+b" in user.changes("two").diff()
    user.changes("one").apply()
    user.changes("two").apply()
    assert (user("log; log of-two; cat b"), user.waiting()) == ("a first\nb first\nb", {"main": Why.MOVED})
    user("git add -A; git commit -qm b; git merge -q --no-edit egressgate/two/main")
    assert not user.changes("two").apply()
    assert user("git for-each-ref refs/egressgate; git status -s") == ""


def test_a_branch_that_the_user_has_reset_is_not_moved_forward_again(user):
    user("save mistake")
    user.run("save a", "review")
    user("git reset -q --hard HEAD~")
    user.changes().apply()
    assert (user("log"), user.waiting()) == ("first", {"main": Why.MOVED})


def test_what_would_lose_history_waits_to_be_asked_for(user):
    user("git branch gone; git branch other; git tag v1; git tag v0")
    before = user.state()
    user.run(
        """
        git branch -qD gone; git tag -d v0; git tag -f v1 $(git commit-tree -m later -p HEAD HEAD^{tree})
        git branch -f other $(git commit-tree -m alone HEAD^{tree})
        """
    )
    assert user.waiting() == {"gone": Why.REMOVAL, "v0": Why.REMOVAL, "v1": Why.TAG, "other": Why.UNRELATED}
    assert user.state() == before
    assert not user.changes().apply()
    assert user("log other; log v1; git branch --list gone; git tag") == "alone\nlater first\nv1"
    assert not user.changes().undo()
    assert user.state() == before


def test_a_renamed_branch_is_deleted_on_request_and_a_sandboxs_own_at_once(user):
    before = user.state()
    with user.sandbox() as box:
        box("git switch -qc draft; save a")
        box("git switch -q main; git merge -q draft; git branch -qd draft")
        assert user("git branch; log") == "* main\na first"
        box("git branch -m trunk")
        assert (box("git branch"), user("git branch")) == ("* trunk", "  main\n* trunk")
    assert not user.changes().apply()
    assert not user.changes().undo()
    assert user.state() == before


def test_a_new_history_in_place_of_the_users_does_not_take_their_head(user):
    user.run("rm -rf .git; git init -qb fresh; git add -A; git commit -qm fresh")
    assert (user("git status -sb; log"), user.waiting()["HEAD"]) == ("## main\nfirst", Why.UNRELATED)


@pytest.mark.parametrize(
    ("begin", "end"),
    [("put mine; git add mine", "git rm -qf mine"), ("git rebase -q --exec false HEAD~ || true", "git rebase --abort")],
    ids=["staged", "rebasing"],
)
def test_a_switch_waits_whole_while_the_user_is_at_work(user, begin, end):
    user("git switch -qc side; save aside; git switch -q main; save second")
    with user.sandbox() as box:
        with box.given.copies[0]._lock:
            before = user(f"{begin}; git status -sb; ls")
            shell(box.copy, "git switch -q side")
        box.step()
        assert user("git status -sb; ls") == before
        assert user.waiting() == {"HEAD": Why.BUSY, "aside": HoldReason.SWITCH, "second": HoldReason.SWITCH}
        user(end)
        assert box("git status -sb; ls") == user("git status -sb; ls") == "## side\naside\nfirst"


def test_a_commit_follows_around_what_the_user_has_staged(user):
    user("put mine; git add mine")
    user.run("put a; git add a; git commit -qm a a")
    assert user("log; git status -s") == "a first\nA  mine"


def test_a_commit_of_the_users_that_is_in_its_editor_is_not_made_to_fail(user):
    user("put mine; git add mine")
    editor = "core.editor=touch ../editing; read line; echo mine >"
    with user.sandbox() as box:
        with subprocess.Popen(["git", "-c", editor, "commit", "-q"], cwd=user.folder, stdin=subprocess.PIPE) as commit:
            eventually((user / "../editing").exists)
            box("put a; git add a; git commit -qm a a")
            commit.communicate(b"\n")
        assert (commit.returncode, user("log")) == (0, "mine first")


def test_an_edit_made_in_the_second_of_the_last_add_is_still_seen(user):
    user("git config core.checkStat minimal; git config core.trustCtime false")
    user("touch -d 2020-01-01 first; git add first; put first FIRST; touch -d 2020-01-01 first .git/index")
    user.run("save a")
    assert user("log; git status -s") == "a first\n M first"


def test_a_rebase_that_stops_inside_changes_nothing_until_it_is_done(user):
    user(f"save notes; {CONFLICT}")
    with user.sandbox() as box:
        box("git rebase side || true")
        assert user("git status -sb; log; cat first") == "## main\nours notes first\nours"
        user("put notes edited")
        assert box("cat notes") == "notes"
        box("put first both; git add first; GIT_EDITOR=true git rebase --continue")
        assert user("git status -sb; log; cat first") == "## main\n M notes\nours theirs notes first\nboth"
        assert (box("cat notes"), user.waiting()) == ("edited", {})


def test_an_unfinished_rebase_reaches_neither_the_user_nor_the_next_sandbox(user):
    user(CONFLICT)
    user.run("git rebase side || true")
    assert user.waiting() == {"HEAD": Why.UNFINISHED, "first": HoldReason.SWITCH}
    look = "git status -sb; cat first; test ! -e .git/rebase-merge"
    assert user(look) == user.run(look) == "## main\nours"


def test_branches_in_worktrees_outside_the_folder_stay(user):
    user("save second; git worktree add -q ../used; git worktree add -q ../rebased")
    user("git -C ../rebased rebase -q --exec false HEAD~ || true")
    user.run("git switch -q rebased; save a; git switch -q used; save b")
    assert user.waiting().items() >= {"used": Why.ELSEWHERE, "rebased": Why.BUSY, "HEAD": Why.ELSEWHERE}.items()
    assert user("git status -sb; cd ../rebased; git rebase --continue; cd ../used; git status -s") == "## main"


def test_undo_leaves_what_the_user_has_built_on(user):
    user.run("git switch -qc side; save a; git branch other")
    user("git rebase -q --exec false HEAD~ || true")
    with pytest.raises(EgressError, match="in progress"):
        user.changes().undo()
    user("git rebase --abort; save mine")
    assert {each.ref for each in user.changes().undo()} >= {"refs/heads/side"}
    assert user("git branch; log") == "  main\n* side\nmine a first"


def test_undo_does_not_take_away_the_branch_that_the_user_is_on(user):
    user.run("git branch side")
    user("git switch -q side")
    assert [each.why for each in user.changes().undo()] == [Why.CHECKED_OUT]
    assert user("git status -sb") == "## side"


def test_a_move_that_was_cut_short_can_still_be_undone(user, monkeypatch):
    def update_and_die(*arguments):
        update(*arguments)
        raise KeyboardInterrupt

    before, update = user.state(), git_writes.update_refs
    user.run("save a", "review")
    with monkeypatch.context() as patch:
        patch.setattr(git_writes, "update_refs", update_and_die)
        with pytest.raises(KeyboardInterrupt):
            user.changes().apply()
    assert not user.changes().apply()
    assert not user.changes().undo()
    assert user.state() == before


def test_the_next_sandbox_has_what_was_staged_stashed_and_fetched_and_nothing_else(user):
    user("put first users; git stash -q")
    user.run(
        """
        put first stashed; git stash -q; put a; git add a; git update-ref refs/remotes/far/main HEAD
        git config alias.mine status; put .git/hooks/pre-commit
        """
    )
    look = "git status -s; git stash list --format=%gd; git branch -r; git config alias.mine || ls .git/hooks"
    assert user(look + " | grep -v sample || true") == "?? a\nstash@{0}"
    assert user.run(look) == "A  a\nstash@{0}\nstash@{1}\n  far/main"
    user.changes().discard()
    assert user.run(look) == "?? a\nstash@{0}"
    user("git stash drop -q")
    user.run("git add a; git update-ref refs/remotes/far/main HEAD", "review")
    assert user.run(look) == "?? a"


@pytest.mark.parametrize(
    "damage",
    [
        "rm -rf .git/objects/*",
        "rm -rf .git/objects/pack; ln -s /tmp .git/objects/pack",
        "echo broken > .git/index",
        "rm .git/config .git/index; mkfifo .git/config .git/index .git/MERGE_HEAD",
        "for each in .git/objects/??/*; do rm -f $each; mkdir $each; done",
        "for each in .git/objects/??/*; do rm -f $each; echo broken > $each; done",
        "rm -rf .git; ln -s /tmp .git",
    ],
)
def test_a_broken_git_folder_costs_neither_the_user_nor_the_next_sandbox(user, damage):
    before = user.state()
    user.run(damage)
    assert user.state() == before
    assert user.run("git fsck; save a; git status -s; log") == user("log") == "a first"


def test_gc_on_either_side_loses_nothing_and_leaves_no_old_packs(user):
    with user.sandbox() as box:
        box("save a; git gc -q --prune=now")
        user("save b; git gc -q --prune=now")
        assert box("save c; git fsck --no-dangling; log") == user("git fsck --no-dangling; log") == "c b a first"
    user("git gc -q --prune=now")
    assert user.run("git fsck; ls .git/objects/pack") == user("ls .git/objects/pack")


def test_what_was_staged_before_an_apply_can_be_committed_after_it(user):
    with user.sandbox("review") as box:
        box("save a; put b; git add b")
        user.changes().apply()
        box("git commit -qm b")
    user.changes().apply()
    assert user("log; git status -s") == "b a first"
