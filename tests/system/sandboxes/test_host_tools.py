"""The user's own toolchains in a sandbox of the process back end, with the real programs and no network."""

import os
import platform
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from egressgate import EgressError, Sandbox
from tests.lab.needs import need_programs
from tests.lab.process import BIN
from tests.lab.unprivileged import as_user

ALONE = ("run", "--backend", "process", "--network", "none")
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"


def put(path, content="", mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(content, path) if isinstance(content, Path) else path.write_text(content)
    path.chmod(mode)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def sh(user, script, *flags, path=(), **variables):
    search_path = ":".join([*map(str, path), SYSTEM_PATH])
    return user.ok(*ALONE, "--host-tools", *flags, "--", "bash", "-lec", script, PATH=search_path, **variables)


def in_process(script, **settings):
    need_programs("bwrap")
    result = Sandbox(backend="process", network="none", **settings).run(["bash", "-lec", script])
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_pyenv_runs_the_users_python_and_cannot_be_changed():
    if not (pyenv := shutil.which("pyenv")) or not shutil.which("python", path=Path(pyenv).parents[1] / "shims"):
        pytest.skip("this user has no pyenv")
    script = "$(pyenv root)/shims/python -c 'import ssl, sys; print(sys.prefix)'"
    expected = subprocess.check_output(["sh", "-c", script], cwd="/", text=True)
    assert in_process(script, host_tools=True) == expected
    assert "Read-only" in in_process("touch $(pyenv root)/shims/new 2>&1 || true", host_tools=True)


def test_cargo_builds_and_installs_into_the_lasting_home():
    need_programs("cargo", "cc")
    script = "cargo new -q --vcs none hello; cargo install -q --offline --debug --path hello"
    in_process(script, host_tools=True, home="rust")
    assert in_process("hello", host_tools=True, home="rust") == "Hello, world!\n"


def test_uv_node_and_go_work_from_the_home_folder(user):
    need_programs("node", "go")
    home, version = user.home, platform.python_version()
    user.run("mkdir", home / ".local")
    put(home / ".local/bin/uv", BIN / "uv", 0o755)
    for name in ("bin", "lib"):
        managed = home / f".local/share/uv/python/cpython-{version}-linux-{platform.machine()}-gnu"
        link(managed / name, Path(sys.base_prefix, name))
    node = put(home / ".nvm/versions/node/v20.0.0/bin/node", Path(shutil.which("node")), 0o755)
    system_go = Path(shutil.which("go")).resolve().parents[1]
    go = put(home / "sdk/go/bin/go", system_go / "bin/go", 0o755)
    for name in ("VERSION", "pkg", "src"):
        link(home / "sdk/go" / name, system_go / name)
    script = """
        uv venv -q --offline --managed-python env; env/bin/python -V; uv cache dir
        node -p process.execPath
        echo 'package main; func main() { println() }' > main.go; go run main.go; go env GOROOT GOCACHE
    """
    said = sh(user, script, "--home", "tools", path=[home / ".local/bin", node.parent, go.parent])
    assert said.splitlines() == [
        *(f"Python {version}", "/home/sandbox/.cache/uv", str(node)),
        *(str(home / "sdk/go"), "/home/sandbox/.cache/go-build"),
    ]
    assert (home / ".local/state/egressgate/homes/tools/.cache/go-build").is_dir()


def test_no_credential_comes_with_a_toolchain(user):
    secret = secrets.token_hex(12)
    url = f"https://me:{secret}@registry.example/"
    files = {
        ".cargo/credentials.toml": f'token = "{secret}"',
        ".cargo/config.toml": url,
        ".local/bin/deploy": secret,
        ".local/share/uv/credentials/credentials.toml": secret,
        ".local/share/uv/tools/tool/uv-receipt.toml": f'index = "{url}"',
        ".nvm/versions/node/v20.0.0/etc/npmrc": f"//registry.example/:_authToken={secret}",
        ".pyenv/.git/config": url,
        ".pyenv/versions/3.13.0/pip.conf": f"index-url = {url}",
        "go/pkg/mod/private/key": secret,
    }
    harmless = [".cargo/bin/tool", ".pyenv/versions/3.12.0/pip.conf", "go/bin/tool"]
    for name, content in (files | dict.fromkeys(harmless, "timeout = 9")).items():
        put(user.home / name, content)
    found = sh(user, f"grep -rl -e {secret} -e timeout {user.home}", path=[user.home / ".local/bin"])
    assert sorted(found.split()) == [str(user.home / name) for name in harmless]
    assert sh(user, f"grep -rl {secret} {user.home} || true", GOBIN=user.home / ".local/bin") == ""


def test_a_project_cannot_choose_what_is_shown(user):
    private = put(user.home / "documents/letter", "private").parent
    link(user.folder / "project/.cargo/bin", private)
    look = f"ls {private} 2>&1 || true"
    assert "No such file" in sh(user, look, "--workspace", "project", CARGO_HOME=user.folder / "project/.cargo")
    assert sh(user, look, CARGO_HOME=user.folder / "project/.cargo") == "letter\n"


def test_a_terminal_that_only_the_home_describes_is_known(user):
    need_programs("tic", "tput")
    source = put(user.folder / "entry", "own-term|a terminal of the user's,\n\tcolors#123,\n")
    assert user.run("tic", "-o", user.home / ".terminfo", source).returncode == 0
    assert sh(user, "tput -T own-term colors", TERM="own-term") == "123\n"


def test_a_program_is_reached_through_its_links_and_brings_nothing_else(tmp_path):
    put(tmp_path / "share/agent/1.0/agent", '#!/bin/sh\nreadlink -f "$0"', 0o755)
    put(tmp_path / "share/agent/login")
    link(tmp_path / "share/agent/current", "1.0")
    program = link(tmp_path / "bin/agent", "../share/agent/current/agent")
    said = in_process(f"{program}; ls {tmp_path}/share/agent", programs=[program])
    assert said.split() == [str(tmp_path / "share/agent/1.0/agent"), "1.0", "current"]
    for wrong, why in ((tmp_path / "none", "no such file"), (Path.home(), "a home folder")):
        with pytest.raises(EgressError, match=why):
            in_process("true", programs=[wrong])
    with pytest.raises(EgressError, match="needs --backend process"):
        Sandbox(host_tools=True, network="none").run(["true"])


def test_the_address_sanitizer_passes_a_sound_program_and_finds_an_overflow():
    need_programs("cc")
    source = "#include <stdlib.h>\nint main(int n, char **_) { char *p = malloc(2); p[n] = 0; free(p); }"
    script = (
        f"echo '{source}' | cc -fsanitize=address -xc -; ./a.out; ./a.out more 2>&1 | grep -om1 heap-buffer-overflow"
    )
    assert in_process(script) == "heap-buffer-overflow\n"


def test_ssh_starts_although_root_has_a_file_in_its_settings(user):
    need_programs("ssh")
    if os.geteuid():
        pytest.skip("only root can make such a file")
    setup = "mount -n -t tmpfs -o mode=755 none /etc/ssh/ssh_config.d; echo 'Port 22' > /etc/ssh/ssh_config.d/a.conf"
    command = as_user(BIN / "egressgate", *ALONE, "--", "ssh", "-G", "code.test", setup=setup)
    result = subprocess.run(command, cwd=user.folder, env=user.environment, capture_output=True, text=True)
    assert "hostname code.test" in result.stdout, result.stderr
