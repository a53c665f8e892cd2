"""The filter holds back what would run on the host or govern sandboxes, however it is offered."""

import os
import shlex
import zlib

import pytest

from egressgate.netpolicy.sandbox.workspace.filter import GOVERNING, RUN_ON_HOST, HoldReason
from egressgate.netpolicy.sandbox.workspace.git_moves import Why
from tests.lab.repository import empty, user  # noqa: F401
from tests.lab.sharing import put

# ruff: noqa: F811 - The fixtures are imported.

FILES = "find . -name .git -prune -o ! -type d -print | sort | xargs"
TASKS = ".vscode/tasks.json"


def test_each_name_is_held_back_at_any_depth_and_in_any_spelling(empty):
    names = (*RUN_ON_HOST, *GOVERNING)
    spellings = [each for name in names for each in (name, name.upper(), f"{name}. ", f"\u200c{name}.\ufeff")]
    held = [each for name in (*spellings, ".GIT", "git~1") for each in (name, f"a/b/{name}", f"c/{name}/d/file")]
    with empty.sandbox() as box:
        for path in (*held, "a/.envrc.example", "a/my.vscode/file"):
            put(box.copy / path)
    assert len(RUN_ON_HOST) >= 37
    assert empty(FILES) == "./a/.envrc.example ./a/my.vscode/file"
    assert empty.waiting().keys() >= set(held)


def test_edits_deletions_and_modes_wait_until_their_own_path_is_included(user):
    user(f"save sub/{TASKS}; save .husky/pre-commit; save .mcp.json")
    user.run(f"put sub/{TASKS} new; chmod +x .husky/pre-commit; rm .mcp.json")
    user.changes().apply(include="sub")
    assert (user("git status -s"), len(user.waiting())) == ("", 3)
    user.changes().apply(include="sub/.vscode")
    assert user("git status -s") == f" M sub/{TASKS}"


@pytest.mark.parametrize(
    ("setup", "path"),
    [
        ("put config/claude/a; ln -s config/claude .claude", "config/claude/settings.json"),
        ("ln -s missing/yet .zshrc", "missing/yet"),
        ("mkdir .claude; ln -s ../one .claude/a; ln -s two one", "two"),
        ("ln -s . .vscode", "tasks.json"),
        ("ln -s ../../scripts/check .git/hooks/pre-push", "scripts/check"),
        ("git config core.hooksPath tools/hooks", "Tools/Hooks/pre-commit"),
        ("git config core.hooksPath .", "pre-commit"),
        ("git config --global core.hooksPath hooks", "hooks/pre-commit"),
        ("git config core.fsmonitor tools/watch", "tools/watch"),
        ("git config include.path ../shared.cfg", "shared.cfg"),
        ("git config include.path ../a.cfg; git config -f a.cfg include.path b.cfg", "b.cfg"),
        ("git config includeIf.onbranch:x.path ../a.cfg; git config -f a.cfg core.hooksPath h", "h/pre-commit"),
        ("mv ../gitconfig dotfile; ln -s project/dotfile ../gitconfig", "dotfile"),
        ("git init -q sub; git -C sub config core.hooksPath ../h", "h/pre-commit"),
    ],
)
def test_what_a_link_or_a_setting_leads_to_is_held_back(user, setup, path):
    user(setup)
    user.run(f"put {path} '# theirs'")
    assert user.waiting()[path] == HoldReason.RUNS
    assert user("grep -rl '# theirs' . || true") == ""


def test_the_way_to_the_hooks_cannot_be_replaced_by_a_link(user):
    user("git config core.hooksPath tools/hooks")
    user.run("put mine/hooks/pre-commit; ln -s mine tools")
    assert user.waiting() == {"tools": HoldReason.RUNS}


def test_plain_files_do_not_become_the_hooks_of_a_new_worktree(user):
    user("git config core.hooksPath hooks")
    with user.sandbox() as box:
        box("put tree/hooks/pre-commit")
        box("git worktree add -q other; mv other/.git tree; rm -r other")
    assert (user.waiting()["tree"], (user / "tree/.git").exists()) == (HoldReason.RUNS, False)
    user.changes().apply(include="tree/hooks")
    assert (user / "tree/.git").exists()


def test_new_links_lead_only_to_ordinary_places(user, tmp_path):
    passing = {"near": "first", "top": ".", "program": "/usr/bin/env", "of-the-image": "/usr/local/bin/absent"}
    held = {
        "out": "../gitconfig",
        "whole": tmp_path,
        "git": ".git/config",
        "tasks": TASKS,
        "back": "top/..",
        "usr": "/usr",
    }
    user.run(
        "; ".join(f"ln -s {target} {name}" for name, target in (passing | held).items())
        + "; git add -A; git commit -qm a"
    )
    assert user.waiting() == dict.fromkeys([*held, "main"], HoldReason.LINK)


@pytest.mark.parametrize("top", ["deep/planted", "."])
@pytest.mark.parametrize("last", ["put HEAD 'ref: refs/heads/main'", "mkdir refs", "put objects/a"])
def test_no_folder_becomes_a_git_folder_a_piece_at_a_time(empty, top, last):
    pieces = {"put HEAD 'ref: refs/heads/main'", "mkdir refs", "put objects/a"} - {last}
    empty.run(f"mkdir -p {top}; cd {top}; {'; '.join(pieces)}")
    empty.run(f"cd {top}; {last}; put config")
    assert set(empty.waiting().values()) == {HoldReason.GIT}
    assert empty(f"git --git-dir={top} rev-parse || echo none") == "none"


@pytest.mark.parametrize(
    "script",
    [
        f"save {TASKS}",
        f"save {TASKS}; git rm -q {TASKS}; git commit -qm gone",
        "git rm -q .mcp.json; git commit -qm gone",
        "git update-index --chmod=+x .mcp.json; git commit -qm mode",
        "save egress.yaml wider",
        "git update-index --no-skip-worktree .env; save .env",
        "put bare/HEAD; put bare/objects/a; put bare/refs/a; git add -A; git commit -qm bare",
        f"git merge -q --no-commit --no-ff side; put {TASKS}; git add -A; git commit -qm merge",
        "git reset -q --hard HEAD~",
        "git reset -q --hard $(git commit-tree -m merge -p HEAD -p HEAD~ HEAD~^{tree})",
    ],
)
def test_a_branch_does_not_follow_commits_that_hold_such_a_change(user, script):
    user("save .env KEY=1; save .mcp.json; save egress.yaml wide; git switch -qc side; save aside; git switch -q main")
    before = user("save egress.yaml narrow; git rev-parse main")
    user.run(script)
    assert user("git rev-parse main; git diff; cat egress.yaml") == f"{before}\nnarrow"
    assert user.waiting()["main"] in set(HoldReason)


@pytest.mark.parametrize(
    ("setup", "script"),
    [
        ("put .egressgate/.gitignore '*'", "save .egressgate/.gitignore '*'"),
        ("put state/admin-token; put state/.gitignore '*'", "save state/.gitignore '*'"),
        ("put .env KEY=1", "save .env KEY=1"),
        ("put .idea/mine", "rm -r .idea; : >.idea; chmod +x .idea; git add .idea; git commit -qm empty"),
    ],
)
def test_a_commit_cannot_pass_by_guessing_what_the_users_folder_holds(user, setup, script):
    before = user(f"{setup}; git rev-parse main")
    user.run(script)
    assert (user("git rev-parse main; git ls-files"), "main" in user.waiting()) == (f"{before}\nfirst", True)


def test_a_held_commit_that_the_user_takes_by_hand_stops_waiting(user):
    with user.sandbox() as box:
        box(f"save {TASKS}")
        user("git merge -q egressgate/job/main; save mine")
        assert box("git status -s; log") == f"mine {TASKS} first"
    assert "main" not in user.waiting()


def test_tags_detached_heads_and_a_new_repositorys_past_are_judged_too(user):
    user.run(
        f"""
        git branch harmless; git switch -q --detach; save {TASKS}; git tag -am note v1; git tag tree HEAD^{{tree}}
        git init -q new; cd new; save .envrc; git rm -q .envrc; git commit -qm gone
        """
    )
    assert user.waiting().items() >= dict.fromkeys(["v1", "HEAD", "main", TASKS], HoldReason.RUNS).items()
    assert (
        user("git status -sb; git tag; git branch --list harmless; git -C new branch") == "## main\n?? new/\n  harmless"
    )


def test_what_the_users_branches_have_passes_but_never_a_governing_file(user):
    user(f"save {TASKS} one; save .mcp.json; save egress.yaml narrow; git switch -qc side; git rm -q .mcp.json")
    user(f"save {TASKS} two; save {TASKS} three; git switch -qc wide main; save egress.yaml wide; git switch -q main")
    with user.sandbox() as box:
        box("save a; git switch -q side; git rebase -q main")
        assert (user(f"git status -sb; cat {TASKS}; ls -A | xargs"), user.waiting()) == (
            "## side\nthree\n.git .vscode a egress.yaml first",
            {},
        )
        box("git switch -q wide")
    assert (user("cat egress.yaml"), user.waiting()) == ("narrow", {"egress.yaml": HoldReason.GOVERNS})


@pytest.mark.parametrize("later", [f"put {TASKS} theirs", "git switch -q look", "git merge -q look"])
def test_what_a_sandbox_supplied_is_not_excused_by_a_branch_that_the_user_made_to_look_at_it(user, later):
    user.run(f"git switch -qc offer; save {TASKS} theirs; git switch -q main")
    user("git branch look egressgate/job/offer")
    user.run(later, name="later")
    assert not (user / TASKS).exists()
    assert user("log main") == "first"


def test_a_deletion_is_not_excused_by_a_branch_on_which_the_sandbox_put_the_users_file(user):
    user("put .claude/settings.local.json")
    with user.sandbox() as box:
        box("git switch -qc side; git add -A; git commit -qm settings")
        box("git switch -q main")
    assert user("log side; ls .claude") == "settings first\nsettings.local.json"


BILLIONS_OF_FILES = r"""
tree=$(printf '100644 blob %s\ta' $(git rev-parse HEAD:first) | git mktree)
for _ in $(seq 6); do tree=$(for n in $(seq 40); do printf '40000 tree %s\t%s\n' $tree $n; done | git mktree); done
git update-ref HEAD $(git commit-tree -m billions -p HEAD $tree)
"""


def commit_of(entries):
    """Return a script that puts a tree, written by hand, on main."""
    return f"""
        blob=$(git rev-parse HEAD:first)
        tree=$(python3 -c 'import sys; id = bytes.fromhex(sys.argv[1]); sys.stdout.buffer.write({entries})' $blob |
            git hash-object -w -t tree --literally --stdin)
        git update-ref HEAD $(git commit-tree -m odd -p HEAD $tree)
    """


@pytest.mark.parametrize(
    "script",
    [
        commit_of('b"100644 .git\\0" + id'),
        commit_of('b"100644 ..\\0" + id'),
        "for n in $(seq 100); do git commit -q --allow-empty -m $n; done" + commit_of('b"100644 .GIT\\0" + id'),
        commit_of('b"100644 .vscode/tasks.json\\0" + id'),
        commit_of('(b"100644 twice\\0" + id) * 2'),
        commit_of('b"120000 .gitmodules\\0" + id'),
        commit_of('b"100644 missing\\0" + id[::-1]'),
        f"echo {'1' * 40} > .git/refs/heads/main",
        "echo $(git rev-parse HEAD:first) > .git/refs/heads/main",
        "git tag -am note v1; mv .git/refs/tags/v1 .git/refs/heads/main",
        "echo $(git rev-parse HEAD^{tree}) > .git/HEAD",
        "git commit -q --allow-empty -m a; git repack -qd; for each in .git/objects/pack/*.pack; do"
        " rm -f $each; echo PACK > $each; done",
        pytest.param(BILLIONS_OF_FILES, marks=pytest.mark.long),
    ],
    ids=lambda script: f"{zlib.crc32(script.encode()):x}",
)
def test_malformed_objects_move_nothing(user, script):
    before = user.state()
    with user.sandbox("review") as box:
        box("git branch sound")
        box(script)
    assert len(user.changes().apply()) == 1
    user("git branch -d sound")
    assert (user.state(), user("find .git -name 'tmp*'")) == (before, "")


def test_an_object_under_anothers_name_is_not_believed(user):
    user.run(
        """
        save a; forged=$(git rev-parse HEAD:a | sed 's,..,&/,'); other=$(echo other | git hash-object -w --stdin)
        cp -f .git/objects/$(echo $other | sed 's,..,&/,') .git/objects/$forged
        """
    )
    assert user("git fsck --no-dangling; log") == "first"
    assert user.waiting()["main"].startswith("git refused it")


def test_only_branches_and_tags_with_sound_names_come_out(user):
    odd = ["heads/-f", "heads/HEAD", "heads/a b", "heads/a\nb", "heads/.a", "heads/a.lock", "heads/a@{1}", "heads/\x1b"]
    others = ["replace/a", "remotes/origin/main", "notes/commits", "egressgate/other/main", "egressgate-undo/a"]
    sound = ["heads/a/-b", "heads/caf\u00e9", "heads/$(a);'b'", os.fsdecode(b"heads/\xff"), "tags/main"]
    user("git branch mine/-a")
    user.run(
        "; ".join(f"put {shlex.quote(f'.git/refs/{name}')} $(git rev-parse HEAD)" for name in odd + others + sound)
    )
    assert user("git fsck; git for-each-ref | wc -l") == str(len(sound) + 2)
    assert user.waiting() == {}


def test_a_symbolic_branch_of_the_users_is_not_written_through(user):
    user("git branch kept; git symbolic-ref refs/heads/alias refs/heads/kept")
    user.run("git update-ref --no-deref refs/heads/alias $(git commit-tree -m a -p HEAD HEAD^{tree})")
    assert (user("log kept"), user.waiting()) == ("first", {"alias": Why.ELSEWHERE})


def test_a_new_repository_keeps_only_remotes_that_name_no_program(empty):
    sound = ["https://git.example/a", "git@git.example:a", "ssh://git@git.example/a"]
    odd = ["ext::sh -c true", "helper://a", "helper::a", "-oProxyCommand=true:a", "ssh://-oProxyCommand=true/a", "$PWD"]
    remotes = "; ".join(f'git config -- remote.r{n}.url "{url}"' for n, url in enumerate(sound + odd))
    empty.run(f"git init -q; {remotes}; git config remote.r0.uploadpack true; git config remote.r0.vcs helper")
    assert empty("git config --get-regexp ^remote | grep -v fetch | cut -d' ' -f2").split("\n") == sound
