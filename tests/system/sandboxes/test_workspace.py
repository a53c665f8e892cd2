"""A person's own repository as a writable workspace: git works, and the sandbox's writes to what matters fail."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from egressgate.netpolicy.sandbox.workspace.inotify import Inotify

from tests.lab.needs import need_programs
from tests.lab.process import policy_text
from tests.lab.waiting import eventually

WIDER = "egress: {allow: [wider.test]}"
PLACEHOLDERS = (".mcp.json", ".idea", ".git/commondir", ".git/config.lock", ".git/egressgate-exclude")


@pytest.fixture
def host(place):
    """Run a script on the host, as the user, in a repository that holds its own policy."""
    need_programs("git")
    place.environment |= {"GIT_CONFIG_GLOBAL": str(place.folder / "gitconfig")}
    del place.environment["EGRESSGATE_POLICY"], place.environment["EGRESSGATE_STATE_DIR"]

    def run(script, folder="repo"):
        done = place.run("sh", "-ec", script, cwd=place.folder / folder)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(
        f"""
        git config --global user.name Ada; git config --global user.email ada@people.example
        git init -q -b main repo; cd repo; mkdir -p teams/ml src .vscode
        echo '{policy_text(include=["teams/ml/rules.yaml", "later/rules.yaml"])}' > egress.yaml
        echo 'egress: {{allow: [ml.test]}}' > teams/ml/rules.yaml
        echo notes > teams/README; echo one > src/code; echo KEY=test > .env.test; echo '{{}}' > .vscode/tasks.json
        git add -A; git commit -qm first
        """,
        ".",
    )
    return run


def start(place, folder="repo", **settings):
    repo = place.folder / "repo"
    usual = {"policy": repo / "egress.yaml", "state_dir": repo / ".egressgate", "network": "none"}
    usual |= {"workspace": place.folder / folder, "writable_workspace": True, "hide": [".env.test"]}
    return place.sandbox(**usual | settings).start()


def inside(box, script):
    done = box.exec(["sh", "-ec", script], env={"GIT_AUTHOR_NAME": "a", "GIT_COMMITTER_NAME": "a", "EMAIL": "a@b.test"})
    assert (done.exit_code, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def changeable(box, *paths):
    """Try to write, replace, remove and rename each path, and return the attempts that succeeded."""
    script = """
        for path; do
            if [ -d "$path" ]; then echo x > "$path/new"; else mkdir -p "${path%/*}/"; echo x >> "$path"; fi &&
                echo "wrote $path"
            mv "$path" "$path.moved" && echo "moved $path"
            echo x > "$path.new" && mv -T "$path.new" "$path" && echo "replaced $path"
            [ -e "$path" ] && rm -rf "$path" && echo "removed $path"
            rm -f "$path.new"
        done 2> /dev/null; true
    """
    return box.exec(["sh", "-c", script, "sh", *(path if "/" in path else f"./{path}" for path in paths)]).stdout


def renamable(box, *folders):
    code = "import os, sys\nfor each in sys.argv[1:]:\n try: os.rename(each, each + '2'); print(each)\n except OSError: pass"  # noqa: E501
    done = box.exec(["python3", "-c", code, *folders])
    assert done.exit_code == 0, done.stderr
    return done.stdout.split()


def contents(folder, paths):
    def content(path):
        return sorted(map(content, path.iterdir()), key=str) if path.is_dir() else path.exists() and path.read_bytes()

    return {path: content(folder / path) for path in paths}


def test_what_governs_and_what_the_host_runs_are_out_of_reach_and_git_works(place, host):
    repo = place.folder / "repo"
    host(
        """
        git init -q -b main ../library; git -C ../library commit -q --allow-empty -m first
        git -c protocol.file.allow=always submodule -q add ../library vendor/library; git commit -qm library
        git init -q nested; echo /nested >> .git/info/exclude; git worktree add -q ../other
        git config core.hooksPath tools/hooks; git config include.path ../local.gitconfig
        echo 'exit 0' > src/check; ln -s ../../src/check .git/hooks/pre-push; git add src; git commit -qm check
        mkdir .egressgate; echo '*' > .egressgate/.gitignore; echo secret > .egressgate/ca.key
        echo KEY=secret > .env.test; echo KEY=local > .env.local; echo '# mine' >> egress.yaml
        """
    )
    of_git = ("config", "config.worktree", "commondir", "hooks", "hooks/pre-commit", "info/attributes")
    protected = [
        *("egress.yaml", "teams/ml/rules.yaml", "later/rules.yaml", "egressgate.compose.yaml", ".egressgate"),
        *(f"{folder}/{name}" for folder in (".git", ".git/modules/vendor/library", "nested/.git") for name in of_git),
        *(".git/worktrees/other/commondir", ".git/worktrees/other/config.worktree", "vendor/library/.git"),
        *("tools/hooks/pre-commit", "local.gitconfig", "src/check", ".gitmodules", ".mcp.json", ".envrc", ".idea"),
        *(".vscode/tasks.json", ".vscode/settings.json", ".claude/commands/run.md"),
    ]
    before = contents(repo, protected)

    with start(place, hide=[".env.test", ".env.local"]) as box:
        assert changeable(box, *protected) == ""
        assert renamable(box, ".git", ".git/info", ".git/modules", "teams", "teams/ml", "nested", "vendor") == []
        assert "wrote teams/README" in changeable(box, "teams/README")  # The attempts do succeed elsewhere.
        assert inside(box, "rm -f teams/README.moved; git checkout -q teams/README; ls -A .egressgate") == ""
        assert box.exec(["cat", ".env.test", ".env.local"]).stdout == ""
        assert inside(box, "git status --short") == ""
        assert host("git status --short") == "?? .env.local\n?? local.gitconfig\n"  # An include must be a file.
        said = inside(
            box,
            """
            git checkout -qb feature; echo two > src/code; echo new > new; git add -A; git commit -qm second
            echo three > src/code; touch untracked; git stash -qu; git stash pop -q; git stash -q; git clean -fdq
            git checkout -q main; git merge -q --no-ff -m merged feature; git reset -q --hard
            git -C vendor/library commit -q --allow-empty -m inside
            git clone -q --template= . clone; git -C clone fetch -q; git gc -q; git diff --name-only HEAD~ HEAD
            """,
        )
        assert said == "new\nsrc/code\n"
        inside(box, "git -C clone config core.fsmonitor 'touch ../ran'; git -C clone config user.name b")
        assert "could not lock" in place.run("git", "config", "a.b", "c", cwd=repo).stderr
        assert box.running

    assert contents(repo, protected) == before
    assert host("git -C clone status --short; git -C clone config --local user.name") == "b\n"
    assert not (repo / "ran").exists()
    assert [warning for warning in box.warnings if "core.fsmonitor" in warning] == box.warnings != []
    assert host("git status --short --ignored") == (
        " M .env.test\n M egress.yaml\n M vendor/library\n?? .env.local\n?? clone/\n!! .egressgate/\n!! nested/\n"
    )
    assert host("git log --all --format=%s -- .env.test .env.local egress.yaml") == "first\n"
    assert [path for path in repo.rglob("*") if path.lstat().st_uid != repo.stat().st_uid] == []


def test_a_worktree_commits_to_its_main_repository_and_gets_no_more_of_it(place, host):
    host("git worktree add -q ../tree; git worktree add -q ../other; git pack-refs --all; echo mine > private")
    main = place.folder / "repo/.git"
    protected = ["config", "hooks", "commondir", "HEAD", "index", "worktrees/other/HEAD"]
    protected += [f"worktrees/tree/{name}" for name in ("commondir", "gitdir", "config.worktree")]
    before = contents(main, protected)

    with start(place, "tree") as box:
        assert changeable(box, ".git", ".mcp.json", *(str(main / path) for path in protected)) == ""
        said = inside(
            box,
            f"""
            git status --short; echo two > src/code; git stash -q; git stash pop -q; git add -A; git commit -qm second
            git worktree prune 2> /dev/null; ls -A {main.parent}
            """,
        )
        assert said == ".git\n"
    assert contents(main, protected) == before
    assert host("git log --format=%s; git status --short --ignored", "tree") == "second\nfirst\n"
    assert "locked" not in host("git worktree list")


def test_saving_the_policy_in_place_keeps_the_sandbox_and_replacing_it_stops_it(place, host):
    policy = place.folder / "repo/egress.yaml"
    with start(place) as box:
        host("echo '# in place' >> egress.yaml; sed -i s/ml.test/ai.test/ teams/ml/rules.yaml")
        assert "# in place" in inside(box, "cat egress.yaml")
        assert "ai.test" in inside(box, "cat teams/ml/rules.yaml")  # A folder of policies alone is frozen whole.
        assert changeable(box, "egress.yaml", "teams/ml/rules.yaml") == ""
        working = box.spawn(["sleep", "60"])
        host("sed -i 's/in place/replaced/' egress.yaml")
        assert working.wait().exit_code != 0
    assert "# replaced" in policy.read_text()
    assert "egress.yaml was replaced" in box.warnings[0]
    assert "[-# in place] [+# replaced]" in box.warnings[1]


@pytest.mark.parametrize("has_inotify", [True, False], ids=["inotify", "polling"])
def test_a_sandbox_that_waits_for_the_policy_to_be_replaced_does_not_get_its_rule_in(
    place, host, monkeypatch, has_inotify
):
    if not has_inotify:
        monkeypatch.setattr(Inotify, "of", lambda folders: None)
    repo = place.folder / "repo"
    with start(place) as box:
        waiting = box.spawn(["sh", "-c", f"touch ready; while :; do echo '{WIDER}' >> egress.yaml; done 2> /dev/null"])
        eventually((repo / "ready").exists)
        host("sed -i '$a # mine' egress.yaml")
        assert waiting.wait().exit_code != 0
    assert (repo / "egress.yaml").read_text().count("wider") == 0, box.warnings
    assert any("# mine" in path.read_text() for path in repo.glob("egress.yaml*"))


def test_a_cli_sandbox_is_cleaned_up_after_sigkill_and_spares_another_on_the_same_folder(place, host):
    repo = place.folder / "repo"
    script = "git commit -q --allow-empty -m inside; echo ready; cat; echo x > .mcp.json || echo refused"
    flags = ("--network", "none", "--workspace", ".:rw", "--hide", ".env.test")
    command = place.command("run", *flags, "--", "sh", "-c", script)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=repo, env=place.environment, **pipes) as owner:
        assert owner.stdout.readline() == "ready\n"
        with start(place) as other:
            assert changeable(other, ".mcp.json", "later/rules.yaml") == ""
        assert (other.warnings, owner.poll()) == ([], None)
        assert all((repo / name).exists() for name in PLACEHOLDERS)
        assert host("git ls-files -t .env.test") == "S .env.test\n"
        os.kill(owner.pid, signal.SIGKILL)
    eventually(lambda: host("git status --short --ignored") == "", 30)
    eventually(lambda: not any((repo / name).exists() for name in PLACEHOLDERS))
    assert host("git ls-files -t .env.test; git log -1 --format=%an") == "H .env.test\nAda\n"


def test_a_running_proxys_own_folder_can_be_the_workspace(place):
    folder, before = Path(place.policy).parent, place.policy.read_text()
    script = f"""
        echo '{WIDER}' >> egress.yaml || echo refused; ls -A .egressgate; echo x > new; rm new
        curl -s {place.origin}/index.html
    """
    listed = sorted(folder.iterdir())
    said = place.ok("run", "--workspace", ".:rw", "--", "sh", "-c", script, cwd=folder)
    assert said == "refused\nfrom the origin"
    assert (place.policy.read_text(), sorted(folder.iterdir())) == (before, listed)
