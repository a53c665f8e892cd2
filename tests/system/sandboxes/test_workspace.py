"""A person's own repository as a `:rw` workspace: git just works on both sides, and every change can be undone."""

import os
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from egressgate.netpolicy.sandbox.workspace.filter import RUN_ON_HOST
from tests.lab.needs import need_programs
from tests.lab.repository import FUNCTIONS, SETTINGS
from tests.lab.waiting import eventually

HUSKY = r"""
git config core.hooksPath .husky/_; mkdir -p .husky/_; echo '*' > .husky/_/.gitignore
echo 'hook=$(dirname "$(dirname "$0")")/$(basename "$0"); [ ! -f "$hook" ] || sh -e "$hook" "$@"' > .husky/_/h
for hook in pre-commit commit-msg; do
    printf '#!/bin/sh\n. "$(dirname "$0")/h"\n' > .husky/_/$hook; chmod +x .husky/_/$hook
done
"""
"""What `husky` does to install itself."""
FLAGS = ("--network", "none", "--workspace", ".:rw")


class Person:
    """The user, in their repository `repo`. To call them is to run a script on the host."""

    def __init__(self, place):
        self.place, self.repo = place, place.folder / "repo"

    def __call__(self, script, folder=None):
        return self._said(self.place.run("sh", "-ec", FUNCTIONS + script, cwd=folder or self.repo))

    def egressgate(self, *words, folder=None):
        return self._said(self.place.egressgate(*words, cwd=folder or self.repo))

    def run(self, script):
        """Return the output of a script in a sandbox of its own, and then egressgate's."""
        done = self.place.egressgate("run", *FLAGS, "--", "sh", "-ec", FUNCTIONS + script, cwd=self.repo)
        return self._said(done), done.stderr

    @contextmanager
    def sandbox(self):
        """Yield a function that runs a script in one lasting sandbox."""
        name = self.egressgate("sandbox", "start", *FLAGS)
        try:
            yield lambda script: self.egressgate("sandbox", "exec", name, "--", "sh", "-ec", FUNCTIONS + script)
        finally:
            self.egressgate("sandbox", "stop", name)

    def popen(self, script, *flags, folder=None):
        command = self.place.command("run", *(flags or FLAGS), "--", "sh", "-ec", FUNCTIONS + script)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=folder or self.repo, env=self.place.environment, **pipes)

    @staticmethod
    def _said(done):
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.rstrip()


@pytest.fixture
def user(place):
    need_programs("git", "git-lfs")
    (place.folder / "gitconfig").write_text(f"{SETTINGS}[core]\nexcludesFile = {place.folder}/ignore\n")
    (place.folder / "ignore").write_text("*.private\n")
    place.environment |= {"GIT_CONFIG_GLOBAL": str(place.folder / "gitconfig")}
    person = Person(place)
    person("git init -q repo; cd repo; save first", place.folder)
    return person


def test_a_sandbox_that_deletes_the_objects_and_a_file_costs_neither(user):
    user("put draft")
    _, told = user.run("rm -rf .git/objects/* draft")
    assert "1 file deleted" in told
    assert user("git fsck; log; ls") == "first\nfirst"
    user.egressgate("changes", "undo")
    assert user("cat draft") == "draft"


def test_git_is_whole_inside(user):
    user(
        f"""
        put .git/info/exclude /remotes; git init -q remotes/library; (cd remotes/library; save code)
        save .husky/pre-commit 'echo checked'; git init -q --bare remotes/origin; git remote add origin ./remotes/origin
        git submodule -q add $PWD/remotes/library lib; save .vscode/settings.json one; git push -qu origin main
        git submodule -q deinit lib; rm -rf .git/modules
        git switch -qc feature; save .vscode/settings.json two; git switch -q main
        {HUSKY}
        """
    )
    with user.sandbox() as inside:
        assert inside("git switch -q feature; cat .vscode/settings.json") == user("cat .vscode/settings.json") == "two"
        inside("git checkout -qb fix origin/main; git branch -m mended; git push -qu origin mended")
        assert user("git status -sb; cat .vscode/settings.json") == "## mended\none"
        inside("git -c protocol.file.allow=always submodule -q update --init")
        assert user("cd lib; git status -s; log; cat code") == "code\ncode"
        assert inside(f"{HUSKY} put a.private; put a; git add -A; git commit -qm a 2>&1") == "checked"
        assert user("git show --format= --name-only; cat a.private") == "a\na.private"
        inside("git rebase -q feature; git switch -q main; git merge -q --no-edit feature")
        assert user("git status -s; cat .vscode/settings.json; log -2 mended") == "two\na two"
        inside("git lfs install --local; git lfs track '*.bin'; git add -A; save large.bin")
    assert user("git lfs ls-files -n; cat $(find .git/lfs/objects -type f)") == "large.bin\nlarge.bin"
    assert "lfs" not in user("git config --local --list | grep ^filter || true; ls .husky/_")


def test_what_would_run_on_the_host_stays_inside_and_nothing_else_appears(user):
    before = user("find . | sort")
    assert user.run("git status -s 2>&1")[0] == ""
    assert user("find . | sort") == before
    files = [f"{name}/pre-commit" if name == ".husky" else name for name in RUN_ON_HOST]
    _, told = user.run(f"for each in {' '.join(files)}; do put $each; put a/$each; done; put tool; chmod 4755 tool")
    assert "held back" in told
    assert user("find . -name .git -prune -o -type f -print | sort") == "./first\n./tool"
    assert stat.S_IMODE((user.repo / "tool").stat().st_mode) == 0o755


def test_a_virtual_environment_and_a_worktree_work_on_both_sides(user):
    user("printf '/tree*\\n.venv*\\n' > .git/info/exclude; git worktree add -q tree")
    user.run("(cd tree; save a); git worktree add -q tree2; cd tree2; save b")
    assert user("for each in tree tree2; do (cd $each; git status -s; save c; log); done") == "c a first\nc b first"
    if user.place.backend == "process":
        need_programs("/usr/bin/python3")
        make = r"""
            /usr/bin/python3 -m venv --without-pip {0}
            printf '#!%s\nimport sys; print(sys.prefix)' $PWD/{0}/bin/python > {0}/bin/tool; chmod +x {0}/bin/tool
        """
        user(make.format(".venv"))
        assert user.run(f".venv/bin/tool; {make.format('.venv2')}")[0] == f"{user.repo}/.venv"
        assert user(".venv2/bin/tool") == f"{user.repo}/.venv2"


def test_the_users_own_git_works_and_is_left_alone_meanwhile(user):
    user("save .pre-commit-config.yaml old")
    own = "cat .git/hooks/pre-push; git config user.signingKey"
    with user.sandbox() as inside:
        user("put .pre-commit-config.yaml new; git commit -qam edit; git config a.b c; git worktree add -q ../other")
        assert user("git show HEAD:.pre-commit-config.yaml") == inside("cat .pre-commit-config.yaml") == "new"
        user("git clone -q . clone; cd clone; put .git/hooks/pre-push hook; git config user.signingKey key")
        assert inside("cd clone; log") == "edit old first"
        user("mv clone renamed")
        assert inside("ls; cd renamed; git status -s; log") == "first\nrenamed\nedit old first"
    assert user(f"cd renamed; {own}") == "hook\nkey"

    starting = [user.popen("git fsck --no-dangling --no-reflogs; git status > /dev/null") for _ in range(2)]
    commits = 0
    while any(each.poll() is None for each in starting) and commits < 1000:
        user("for n in $(seq 20); do echo $n >> first; git commit -qam more; done")
        commits += 20
    assert [(each.communicate()[0], each.returncode) for each in starting] == [("", 0)] * 2
    assert user("git rev-list --count HEAD; git status -s") == f"{commits + 3}\n?? renamed/"


def test_the_policy_is_the_users_to_edit_while_the_sandbox_goes_on(user):
    policy = Path(user.place.policy)
    before, url = policy.read_text(), f"{user.place.origin}/index.html"
    script = f"""
        echo 'egress: {{allow: [wider.test]}}' > egress.yaml; test ! -e .egressgate; echo ready
        while read line; do curl -so /dev/null -w '%{{http_code}}\\n' {url} || echo curl ended with $? >&2; done
    """
    with user.popen(script, "--workspace", ".:rw", folder=policy.parent) as sandbox:

        def status():
            print(file=sandbox.stdin, flush=True)
            return sandbox.stdout.readline().strip()

        assert (sandbox.stdout.readline(), status()) == ("ready\n", "200")
        try:
            user("for n in $(seq 2000); do echo $n >> busy.log; done; rm busy.log", policy.parent)
            user("sed -i s/origin/elsewhere/ egress.yaml", policy.parent)
            eventually(lambda: status() == "403", 30)
            assert policy.read_text() == before.replace("origin", "elsewhere")
        finally:
            policy.write_text(before)
        eventually(lambda: status() == "200", 30)
    assert (sandbox.returncode, policy.read_text()) == (0, before)


@pytest.mark.parametrize("ending", ["renamed", "killed"])
def test_a_planted_hook_never_reaches_the_folder(user, ending):
    script = """
        git init -q planted; cd planted; put .git/hooks/post-checkout; git config core.fsmonitor planted
        put file; echo ready; cat
    """
    with user.popen(script) as sandbox:
        assert sandbox.stdout.readline() == "ready\n"
        eventually(lambda: (user.repo / "planted/file").exists() and (user.repo / "planted/.git/config").exists(), 30)
        if ending == "killed":
            os.kill(sandbox.pid, signal.SIGKILL)
        else:
            user.repo = user.repo.rename(user.repo.with_name("renamed"))
    user.egressgate("changes", "list")
    assert (
        user("cd planted; git status -s; find .git -name post-checkout; git config core.fsmonitor || true") == "?? file"
    )


def test_three_hundred_nested_repositories(user):
    user("git init -q --template= many/0; (cd many/0; save code); for n in $(seq 299); do cp -a many/0 many/$n; done")
    assert user.run("cd many/299; save more; log")[0] == user("cd many/299; log") == "more code"


def test_both_sides_work_at_once_and_one_command_brings_back_all_that_the_sandbox_deleted(user):
    user("git init -q library; cd library; save code", user.place.folder)
    user(
        f"""
        git submodule -q add ../library lib; save .gitignore '/tree\n/.venv'; save .husky/pre-commit true; {HUSKY}
        {sys.executable} -m venv --without-pip .venv; git worktree add -q tree; (cd tree; save upstream)
        save mine; put draft
        """
    )
    state = """
        for each in . lib tree; do (cd $each; git fsck --no-dangling; git status -sb; git log --oneline); done
        find . -name .git -prune -o -printf '%p %m %l\\n' -type f -exec cksum {} + | sort
    """
    with user.sandbox() as inside:
        user("put draft edited")
        inside("git rebase -q tree; save theirs; (cd lib; save patch); git commit -qam newer")
        user("save ours; put first edited")
        inside("put last; git add last; git commit -qm last")
        assert inside("log -6; cat draft first") == user("log -6; cat draft first")
    assert user("log -6; git status -s") == "last ours newer theirs mine upstream\n M first\n?? draft"
    before = user(state)

    _, told = user.run("rm -rf ./* ./.[!.]*")
    assert "files deleted" in told
    assert not (user.repo / "draft").exists()
    user.egressgate("changes", "undo")
    assert user(state) == before
    assert user.run("git status -s; cd lib; log")[0] == " M first\n?? draft\npatch code"
