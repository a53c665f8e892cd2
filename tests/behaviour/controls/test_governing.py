"""No sandbox can change what governs it. The proxies are real; the engine is asked only for its list of containers."""

import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressgate import __version__
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.sandbox.workspace.governing_files import learn_protection
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.governing import Machine, describe, inode_of, trace
from tests.lab.origins import Handler
from tests.lab.process import free_port, policy_text
from tests.lab.sharing import attempt, inside, put, sharing

LIMITS, UNKNOWN = "its own limits", "not known which files govern"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Start sandboxes from a folder that has no proxy's files in it."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")


def flags(proxy):
    return {"admin": f"127.0.0.1:{proxy.admin_port}", "admin_token_file": str(proxy.state / "admin-token")}


def verdict(folder, *hidden, of=("anything",), mode="rw", containers=(), **given):
    """Return the refusal, or else what a sandbox may do with each of the paths `of`."""

    def listed(filters=None, **_):
        return [each for each in containers if each.labels or not filters]

    folder.mkdir(parents=True, exist_ok=True)
    client = SimpleNamespace(containers=SimpleNamespace(list=listed))
    learn = partial(learn_protection, client, Deployment.find("none", **given), "agent")
    try:
        return attempt(folder, *hidden, of=of, mode=mode, learn=learn)
    except SetupError as error:
        return str(error)


def test_every_file_that_the_proxy_reads_is_protected_from_any_folder(prepare, tmp_path):
    names = ("policy", "include", "secrets", "key", "script", "hosts", "log", "ca", "state")
    at = {name: tmp_path / name / "file" for name in names}
    put(at["policy"], policy_text(include=[str(at["include"])]))
    put(at["include"], "egress: {allow: [a.test]}")
    put(at["secrets"], f"secrets: {{a: {{file: {at['key']}}}, b: {{command: [sh, {at['script']}]}}}}")
    for name in ("key", "script", "hosts", "log"):
        put(at[name])
    proxy = prepare(
        policy=at["policy"], secrets=at["secrets"], hosts_file=at["hosts"], audit_log=at["log"], origin_ca=at["ca"]
    )
    put(at["ca"], (proxy.folder / "origins.pem").read_text())
    proxy.state = proxy.settings["state_dir"] = at["state"]
    given = flags(proxy.start())

    for name in ("policy", "include", "script", "hosts", "log", "ca"):
        assert verdict(tmp_path / name, of=["file", "other"], **given) == "held free", name
    assert verdict(tmp_path / "state", of=["file"], **given) == "hidden"
    everything = ["policy/file", "secrets/file", "key/file", "key/other", "state/file/admin-token"]
    assert verdict(tmp_path, of=everything, **given) == "held hidden hidden free hidden"
    assert "state folder" in verdict(at["state"] / "below", **given)
    assert verdict(tmp_path / "policy/below", **given) == verdict(tmp_path / "other", **given) == "free"

    for name in ("secrets", "key"):
        for mode in ("ro", "rw", "review"):
            assert verdict(tmp_path / name, of=["file"], mode=mode, **given) == "hidden"
    assert verdict(tmp_path / "policy", of=["file"], mode="ro", **given) == "read-only"
    for name in names:
        assert LIMITS in verdict(tmp_path / name, mode="direct", **given), name


def test_links_do_not_get_round_it(prepare, tmp_path):
    put(policy := tmp_path / "real/conf/main.yaml", policy_text())
    put(settings := tmp_path / "settings/proxy.env")
    links = {
        "first/main.yaml": "../second/conf/main.yaml",
        "second/conf": "../third/conf",
        "third/conf": "../real/conf",
    }
    proxy = prepare(policy=tmp_path / "first/main.yaml")
    for link, target in (links | {"alias": "real", proxy.state / "proxy.env": settings}).items():
        (tmp_path / link).parent.mkdir(exist_ok=True)
        (tmp_path / link).symlink_to(target)
    given = flags(proxy.start())
    learn = partial(learn_protection, None, Deployment.find("none", **given), "agent")
    with sharing(tmp_path, mode="rw", learn=learn) as box:
        for link in links:
            inside(box, link).unlink()
            inside(box, link).symlink_to("../work")
    assert {link: str((tmp_path / link).readlink()) for link in links} == links
    for name in ("first", "second", "third"):
        assert LIMITS in verdict(tmp_path / name, mode="direct", **given)
    for name, path in {"real": "conf/main.yaml", "alias": "conf/main.yaml", "alias/conf": "main.yaml"}.items():
        assert verdict(tmp_path / name, of=[path], **given) == "held"
    assert verdict(tmp_path / "settings", of=["proxy.env"], **given) == "hidden"

    (deep := tmp_path / "work/deep").mkdir(parents=True)
    (deep / "symbolic").symlink_to(policy)
    assert verdict(deep.parent, **given) == "free"
    (deep / "hard").hardlink_to(policy)
    assert LIMITS in verdict(deep.parent, mode="direct", **given)
    assert (verdict(deep.parent, of=["deep/hard"], **given), policy.read_text()) == ("free", policy_text())
    (deep / "notes.txt").hardlink_to(proxy.state / "ca.key")
    assert verdict(deep.parent, of=["deep/notes.txt"], mode="ro", **given) == "hidden"


def test_the_place_of_an_include_that_is_still_missing_is_protected(start, tmp_path):
    proxy = start()
    (tmp_path / "teams").mkdir()
    proxy.reload(policy_text(include=[str(tmp_path / "teams/new/ml.yaml")]))
    assert verdict(tmp_path / "teams", of=["new/ml.yaml", "other"], **flags(proxy)) == "held free"
    assert not (tmp_path / "teams/new/ml.yaml").exists()
    assert verdict(tmp_path / "teams/new", of=["ml.yaml", "other"], **flags(proxy)) == "held free"
    assert verdict(tmp_path / "teams/another", **flags(proxy)) == "free"


def test_a_renamed_folder_is_followed_and_its_old_place_kept(start, tmp_path):
    put(policy := tmp_path / "old/app/main.yaml", policy_text())
    given = flags(start(policy=policy))
    (tmp_path / "new").mkdir()
    policy.parent.rename(tmp_path / "new/renamed")
    assert LIMITS in verdict(tmp_path / "new/renamed", **given)
    assert verdict(tmp_path / "new", of=["renamed/main.yaml", "other"], **given) == "held free"
    assert verdict(tmp_path / "old", of=["app/main.yaml"], **given) == "held"
    assert verdict(tmp_path / "old/app", of=["main.yaml"], **given) == "held"
    assert verdict(tmp_path / "other", **given) == "free"


def test_a_state_folder_is_hidden_and_an_unknown_proxys_folder_is_never_writable(start, tmp_path):
    put(token := tmp_path / "keys/token", os.urandom(16).hex())
    apart, unknown = start(admin_token_file=token), start()
    given = flags(apart) | {"admin_token_file": str(token)}
    assert not (apart.state / "admin-token").exists()
    for proxy in (apart, unknown):
        assert verdict(proxy.folder, of=["state/ca.key"], mode="ro", **given) == "hidden"
        assert "state folder" in verdict(proxy.state, mode="ro", **given)
    assert verdict(apart.folder, of=["state/ca.key", "egress.yaml"], **given) == "hidden held"
    assert LIMITS in verdict(unknown.folder, **given)


def test_a_token_that_may_only_issue_learns_enough(start, tmp_path):
    proxy = start()
    put(token := tmp_path / "keys/token", proxy.call("admins", name="ci", scopes=["issue:ag*"]).json()["token"])
    given = flags(proxy) | {"admin_token_file": str(token)}
    assert verdict(proxy.folder, of=["egress.yaml"], **given) == "held"
    assert verdict(tmp_path / "other", **given) == "free"


def answering(web, status, answer, version=__version__):
    class Admin(Handler):
        def do_GET(self):
            body = msgspec.json.encode({"version": version}) if "whoami" in self.path else answer
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    return f"127.0.0.1:{web(handler=Admin).port}"


def test_what_cannot_be_learnt_refuses_a_writable_mount_with_the_reason(start, web, tmp_path):
    put(wrong := tmp_path / "keys/wrong", os.urandom(16).hex())
    given = flags(start())
    for change, reason in (
        ({"admin_token_file": str(wrong)}, "does not accept the token"),
        ({"admin_token_file": None}, "Cannot read the admin token"),
        ({"admin": f"127.0.0.1:{free_port()}"}, "No proxy answers"),
        ({"admin": answering(web, 404, b'{"error": "Not Found"}')}, "answered 404"),
        ({"admin": answering(web, 200, b"{}", version=None)}, "is older than this egressgate"),
        ({"admin": answering(web, 200, b"{}")}, "does not say which files"),
    ):
        said = verdict(tmp_path / "work", **given | change)
        assert (UNKNOWN in said, reason in said) == (True, True), said
        assert verdict(tmp_path / "work", mode="ro", **given | change) == "read-only"


def test_with_no_proxy_running_only_this_folders_files_are_protected(namespace, tmp_path):
    assert verdict(Path.cwd()) == "free"
    put(Path("egress.yaml"), policy_text(include=["teams/ml.yaml"]))
    own = ["egress.yaml", "teams/ml.yaml", "egressgate.compose.yaml", ".egressgate/secrets.yaml"]
    assert verdict(Path.cwd(), of=own) == "held held held held"
    assert verdict(Path("teams"), of=["ml.yaml"]) == "held"
    assert verdict(Path("out")) == "free"
    with socket.create_server(("127.0.0.1", 9128)) as another_projects:
        assert verdict(Path("out")) == "free"
        another_projects.setblocking(False)
        with pytest.raises(BlockingIOError):
            another_projects.accept()


def container(binds, *, labels=None, running=True, port=None, settings=()):
    mounts = [{"Type": "bind", "Source": str(source), "Destination": str(place)} for place, source in binds.items()]
    attrs = {"Mounts": mounts, "Config": {"Hostname": "abc", "Env": settings}, "State": {"Running": running}}
    ports = {"9128/tcp": port and [{"HostIp": "127.0.0.1", "HostPort": port}]}
    return SimpleNamespace(name="proxy-1", attrs=attrs, labels=labels, ports=ports)


def test_a_proxy_in_a_virtual_machine_is_followed_through_its_mounts(web, tmp_path):
    """`guest` stands for the container's view: the same names as in `host`, with other inodes."""
    guest, host = tmp_path / "guest", tmp_path / "host/app"
    for root in (guest, host):
        for name in ("teams/ml.yaml", "keys/key", "state/store.sqlite"):
            put(root / name)
    put(token := tmp_path / "token", os.urandom(16).hex())
    report = describe(guest / "state", [guest / "teams/ml.yaml"], [guest / "keys/key"])
    report = msgspec.structs.replace(report, machine=Machine("another kernel", (1, 1), "abc"))
    given = {"admin": answering(web, 200, msgspec.json.encode(report)), "admin_token_file": str(token)}
    assert "neither this machine nor one of its containers" in verdict(host / "out", **given)

    given["containers"] = [container({guest: host})]
    assert verdict(host / "teams", of=["ml.yaml"], **given) == "held"
    assert verdict(host.parent, of=["app/teams/ml.yaml", "app/keys/key", "app/state"], **given) == "held hidden hidden"
    assert verdict(host / "keys", of=["key"], mode="ro", **given) == "hidden"
    assert verdict(host / "out", **given) == verdict(guest / "teams", **given) == "free"
    host.rename(tmp_path / "renamed")
    assert "has since been moved" in verdict(tmp_path / "renamed/teams", **given)


def test_a_stack_that_cannot_be_asked_is_protected_by_its_mounts(namespace, tmp_path):
    for name in ("app/egress.yaml", "data/state/proxy.env", "project/compose.yaml"):
        put(tmp_path / name)
    binds = {"/policy": tmp_path / "app", "/state": tmp_path / "data/state"}
    labels = {"com.docker.compose.project.working_dir": str(tmp_path / "project")}
    stopped, silent = container(binds, labels=labels, running=False), container(binds, labels=labels, port="9999")
    for stack in (stopped, silent):
        assert LIMITS in verdict(tmp_path / "app", containers=[stack])
        assert verdict(tmp_path / "data", of=["state"], containers=[stack]) == "hidden"
        files = ["egressgate.compose.yaml", ".env"]
        assert verdict(tmp_path / "project", of=files, containers=[stack]) == "held held"
        assert verdict(tmp_path / "other", containers=[stack]) == "free"
    assert verdict(tmp_path / "app/out", containers=[stopped]) == "free"
    assert "proxy-1, which does not say" in verdict(tmp_path / "app/out", containers=[silent])


def test_a_stopped_stacks_policy_is_protected_if_it_reads_nothing_else_there(namespace, tmp_path):
    put(tmp_path / "app/main.yaml", policy_text(include=["ml.yaml"]))
    put(tmp_path / "state/proxy.env")
    binds, settings = (
        {"/policy": tmp_path / "app", "/state": tmp_path / "state"},
        ["EGRESSGATE_POLICY=/policy/main.yaml"],
    )

    def said(*more):
        stack = container(binds, labels={"a": "b"}, running=False, settings=[*settings, *more])
        return verdict(tmp_path / "app", of=["main.yaml", "ml.yaml", "other"], containers=[stack])

    assert said() == "held held free"
    assert LIMITS in said("EGRESSGATE_HOSTS_FILE=/policy/hosts")
    put(tmp_path / "state/secrets.yaml", "secrets: {a: {command: [sh, /policy/key.sh]}}")
    assert LIMITS in said()


def test_a_proxy_on_this_machine_is_understood_without_dockers_library(start):
    proxy = start()
    code = f"""
import sys
from egressgate import __version__
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate import __version__
from egressgate.netpolicy.sandbox.workspace import governing_files, sharing
protection = governing_files.learn_protection(None, Deployment.find("none", **{flags(proxy)}), "agent")
print("docker" in sys.modules, protection.doubts, min(protection.private_paths))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"False [] {proxy.state}\n"


def test_a_trace_ends_where_the_kernel_does(tmp_path):
    put(tmp_path / "a/b/file")
    for link, target in {"up": "..", "a/up": "../a/b", "a/b/up": tmp_path, "loop": "loop", "a/loop": "gone"}.items():
        (tmp_path / link).symlink_to(target)

    @given(st.lists(st.sampled_from(["a", "b", "up", "loop", "file", ".."]), max_size=6), st.sampled_from(["", "file"]))
    def check(names, last):
        found = trace(path := tmp_path.joinpath(*names, last))
        assert found.exists == path.exists()
        assert not found.exists or found.steps[-1].inode == inode_of(path.stat())
        assert not found.missing or (Path(found.missing).parent.is_dir() and not os.path.lexists(found.missing))

    check()
