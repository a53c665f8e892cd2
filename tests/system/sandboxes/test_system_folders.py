"""What the process back end shows of the system's folders, which here are stand-ins in a mount namespace."""

import os
import secrets
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from egressgate.netpolicy.sandbox.backends.process.private_files import MAX_HIDDEN
from tests.lab.engine import USER
from tests.lab.needs import unavailable
from tests.lab.process import BIN, ROOT
from tests.lab.unprivileged import as_user
from tests.system.sandboxes.conftest import users_folder

PLACES = ("opt", "etc/opt", "usr/src")
OTHER_GROUP = 4242
# An access list as the kernel stores it: the owner, one more user, the group, the mask and all others.
READABLE_BY_THE_USER = struct.pack(
    "<I" + "HHi" * 5, 2, *(1, 6, -1), *(2, 4, USER), *(4, 0, -1), *(16, 4, -1), *(32, 0, -1)
)


class System:
    def __init__(self, user, folder):
        self.user, self.folder = user, folder
        for place in PLACES:
            (folder / place).mkdir(parents=True)

    def put(self, name, text=None, mode=0o644, owner=(0, 0)):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text or ''} found:{name}\n")
        os.chown(path, *owner)
        path.chmod(mode)
        return path

    def run(self, script, *flags, root=False, **environment):
        """Run a script in a sandbox that the user, who has one more group, or root starts on the user's folder."""
        needed = [path for path in (Path(sys.base_prefix).resolve(), ROOT) if path.is_relative_to("/opt")]
        setup = [f"mkdir -p {self.folder}{path}; mount -n --rbind {path} {self.folder}{path}" for path in needed]
        setup += [f"mount -n --rbind {self.folder}/{place} /{place}" for place in PLACES]
        setup += ['exec "$@"' if root else f'exec setpriv --reuid={USER} --regid={USER} --groups={OTHER_GROUP} -- "$@"']
        words = [BIN / "egressgate", "run", "--backend=process", "--network=none", "--workspace=.", *flags]
        command = as_user(*words, "--", "sh", "-c", script, setup="\n".join(setup))
        environment = self.user.environment | {"DOCKER_HOST": f"unix://{self.user.home}/none.sock"} | environment
        return subprocess.run(command, cwd=self.user.folder, env=environment, capture_output=True, text=True)

    def readable(self, names, **options):
        result = self.run(f"cd /; cat {' '.join(names)}; echo ran", **options)
        assert result.stdout.endswith("ran\n"), result.stderr
        return [name for name in names if f"found:{name}\n" in result.stdout]


@pytest.fixture
def system(user):
    if os.geteuid():
        unavailable("this needs root")
    folder = users_folder(user.home.parent)
    folder.chmod(0o755)
    yield System(user, folder)
    shutil.rmtree(folder)


@pytest.mark.parametrize("root", [False, True], ids=["a user", "root"])
def test_only_what_anyone_may_read_is_shown_and_no_credential(system, root):
    word = secrets.token_hex(8)
    private = {
        "opt/top": {"mode": 0o600, "owner": (USER, 0)},
        "opt/app/a/b/c/own": {"mode": 0o600, "owner": (USER, USER)},
        "etc/opt/of-the-group": {"mode": 0o640, "owner": (0, USER)},
        "usr/src/of-another-group": {"mode": 0o640, "owner": (0, OTHER_GROUP)},
        "etc/opt/by-a-list": {"mode": 0o600},
        "opt/closed/file": {},
        "opt/unlisted/file": {"mode": 0o600, "owner": (USER, USER)},
        **{name: {} for name in ("opt/app/.env", "opt/app/.ssh/deploy", "etc/opt/k3s.yaml", "etc/opt/auth.conf.d/a")},
        "opt/moved-agent/config.toml": {},
        "opt/app/.git/config": {"text": f"url = https://me:{word}@git.example/app"},
        "etc/opt/pip.conf": {"text": f"index-url = https://me:{word}@index.example/"},
        "etc/opt/npmrc": {"text": f"//registry.example/:_authToken={word}"},
        "etc/opt/server.key": {"text": "-----BEGIN " + "PRIVATE KEY-----"},
        "opt/maven/settings.xml": {"text": f"<password>{word}</password>"},
    }
    public = {
        "opt/app/a/b/c/public": {"owner": (USER, USER)},
        "opt/app/.env.example": {},
        "opt/tool/.env/bin/python": {},
        "etc/opt/wgetrc": {"text": "# https_proxy = http://user:password@proxy.example\n"},
        "usr/src/pip.conf": {"text": "index-url = https://index.example/"},
        "usr/src/settings.xml": {"text": "<!--\n<password>yours</password>\n-->"},
    }
    for name, options in (private | public).items():
        system.put(name, **options)
    os.setxattr(system.folder / "etc/opt/by-a-list", "system.posix_acl_access", READABLE_BY_THE_USER)
    os.chown(system.folder / "opt/closed", USER, USER)
    (system.folder / "opt/closed").chmod(0o700)
    (system.folder / "opt/unlisted").chmod(0o711)
    (system.folder / "usr/src/link").symlink_to("/opt/top")
    assert system.readable([*private, *public, "usr/src/link"], root=root, CODEX_HOME="/opt/moved-agent") == [*public]
    assert {path.stat().st_uid for path in system.user.home.glob(".local/state/egressgate/taints/**")} == {USER}


def test_the_entries_of_an_opt_that_is_itself_private_are_not_shown(system):
    system.put("opt/app/file")
    os.chown(system.folder / "opt", USER, USER)
    (system.folder / "opt").chmod(0o700)
    assert system.readable(["opt/app/file"]) == []


def test_too_many_private_files_hide_their_folder_which_can_still_be_mounted(system):
    names = [f"opt/app/data/{number % 7}/{number}" for number in range(MAX_HIDDEN + 1)]
    for name in names:
        system.put(name, mode=0o600, owner=(USER, USER))
    system.put("opt/app/program")
    script = "cat /opt/app/program /opt/app/data/0/0"
    hidden = system.run(script)
    assert (hidden.stdout, "one by one: /opt/app/data." in hidden.stderr) == (" found:opt/app/program\n", True)
    assert "found:opt/app/data/0/0" in system.run(script, "--mount=/opt/app/data:/opt/app/data").stdout
