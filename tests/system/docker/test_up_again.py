"""`up` on a stack that is already there: after an edit, and after a mistake."""

import base64
import json
import secrets
from contextlib import closing

import docker
import pytest
import yaml

from egressgate.netpolicy.docker import image
from egressgate.netpolicy.docker.deployment import Deployment
from egressgate.netpolicy.docker.network import find_network
from egressgate.netpolicy.firewall.firewall import LOAD_MODULE
from egressgate.netpolicy.stack import _await_guard
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.messages import Drift, DriftKind, GuardReport
from tests.lab.origins import CA, Web, server_context
from tests.lab.process import policy_text
from tests.lab.stack import OUTSIDE
from tests.lab.waiting import eventually


def service(engine, network, name):
    labels = [f"egressgate.stack={network}", f"com.docker.compose.service=egressgate-{name}"]
    (container,) = engine.client.containers.list(all=True, filters={"label": labels})
    return container


@pytest.mark.long
def test_a_mistake_in_the_settings_is_named_and_once_it_is_mended_up_works(stack, project, engine, cleanup):
    """It uses Compose 1, which cannot replace a container on a current engine, and a broken credential helper."""

    def up(settings):
        (project.folder / ".egressgate/proxy.env").write_text(settings)
        return project.egressgate("up")

    (project.folder / "egress.yaml").write_text(policy_text())
    (project.folder / "config.json").write_text(json.dumps({"credHelpers": {"registry.example": "absent"}}))
    project.environment["DOCKER_CONFIG"] = str(project.folder)
    project.ok("up", "--network", "mended", "--admin", "127.0.0.1:9206")
    cleanup.callback(project.ok, "down")
    first = service(engine, "mended", "proxy").id

    for path in ("/policy/ca.pem", "/etc/ssl/only-on-the-host.pem"):
        refused = up(f"EGRESSGATE_ORIGIN_CA={path}\n")
        assert (refused.returncode, f"EGRESSGATE_ORIGIN_CA names {path}" in refused.stderr) == (2, True), refused.stderr
    assert (service(engine, "mended", "proxy").id, service(engine, "mended", "proxy").health) == (first, "healthy")

    # Only the proxy finds this one, so the stack is left with a proxy that keeps crashing and a guard that is alone.
    (project.folder / "ca.pem").write_text("no certificate")
    crashed = up(settings := "EGRESSGATE_ORIGIN_CA=/policy/ca.pem\nEGRESSGATE_HOSTS_FILE=/etc/passwd\n")
    assert (crashed.returncode, "/policy/ca.pem" in crashed.stderr) == (2, True), crashed.stderr
    eventually(lambda: service(engine, "mended", "guard").health == "unhealthy", 60)
    CA.cert_pem.write_to_path(project.folder / "ca.pem")
    mended = up(settings)
    assert mended.returncode == 0, mended.stderr
    assert "EGRESSGATE_ORIGIN_CA=/policy/ca.pem" in service(engine, "mended", "proxy").attrs["Config"]["Env"]


@pytest.mark.long
def test_secrets_that_root_writes_after_up_are_in_force_after_the_next(stack, project, engine, outside, cleanup):
    def save(name, text):
        (project.folder / ".egressgate" / name).write_text(text)
        (project.folder / ".egressgate" / name).chmod(0o600)

    def sent():
        api.requests.clear()
        project.ok("run", "--", "curl", "-s", f"https://{OUTSIDE}/", root=True)
        return [seen.headers["Authorization"] for seen in api.requests]

    with outside.namespace.entered():
        api = cleanup.enter_context(closing(Web(host=OUTSIDE, port=443, tls=server_context(OUTSIDE))))
    project.use_compose_plugin()
    project.run("mkdir", ".egressgate")
    CA.cert_pem.write_to_path(project.folder / "ca.pem")
    save("proxy.env", "EGRESSGATE_ORIGIN_CA=/policy/ca.pem\n")
    allow = {"host": OUTSIDE, "credential": {"secret": "api"}}
    (project.folder / "egress.yaml").write_text(policy_text([allow]))
    project.ok("up", "--network", "late", "--admin", "127.0.0.1:9207", root=True)
    cleanup.callback(project.ok, "down", root=True)
    proxy = service(engine, "late", "proxy").id

    save("key", key := secrets.token_hex())
    save("secrets.yaml", "secrets: {api: {file: key}}")
    eventually(lambda: "has not reloaded" in project.ok("doctor", root=True))
    project.ok("up", root=True)
    assert sent() == [f"Bearer {key}"]

    save("secrets.yaml", "secrets: {api: {}}")
    refused = project.egressgate("up", root=True)
    assert (refused.returncode, "secrets.yaml:1: a secret comes from" in refused.stderr) == (2, True), refused.stderr
    assert (sent(), service(engine, "late", "proxy").id) == ([f"Bearer {key}"], proxy)


@pytest.mark.parametrize(
    "mount",
    ["./.egressgate:/state:ro", "${STATE:-./.egressgate}:/state/", {"source": ".egressgate", "target": "/state"}],
)
def test_a_compose_file_that_gives_the_guard_the_admin_token_is_refused(stack, project, engine, mount):
    project.ok("init", "--compose", "--network", "wide", "--subnet", "10.79.0.0/24", "--admin", "127.0.0.1:9204")
    file = project.folder / "egressgate.compose.yaml"
    document = yaml.safe_load(file.read_text())
    document["services"]["egressgate-guard"]["volumes"] = [{"type": "bind", **mount} if "target" in mount else mount]
    file.write_text(yaml.safe_dump(document))
    refused = project.egressgate("up")
    assert (refused.returncode, "add /guard to both" in " ".join(refused.stderr.split())) == (2, True), refused.stderr
    assert engine.client.containers.list(all=True, filters={"label": "egressgate.stack=wide"}) == []


def test_a_guard_that_finds_no_br_netfilter_is_believed_at_once(unguarded):
    """Where the engine's kernel cannot be asked beforehand, this is how `up` learns of it."""
    client, admin = unguarded.engine.client, Deployment.find().admin
    fence = find_network(client, "egressgate").fence
    drift = Drift(DriftKind.BRIDGE_FILTERING_OFF, f"br_netfilter is not loaded: run `{LOAD_MODULE}`")
    admin.call("POST", "firewall", GuardReport(fence.bridge, fence.proxy, [drift], [], 0))
    with pytest.raises(SetupError, match="modprobe br_netfilter"):
        _await_guard(client, "egressgate", fence, admin)


@pytest.mark.parametrize(
    ("config", "logins", "complains"),
    [
        ({"credHelpers": {"base.example": "working", "other.example": "broken"}}, {"base.example": "someone"}, False),
        ({"credsStore": "working"}, {"base.example": "someone"}, False),
        ({"credsStore": "broken"}, {"base.example": None}, True),
        ({"credsStore": "absent"}, {"base.example": None}, True),
    ],
    ids=["another registry's is broken", "a store", "a broken store", "a missing store"],
)
def test_a_build_gets_the_login_of_its_base_image_alone(engine, tmp_path, monkeypatch, config, logins, complains):
    for name, script in (("working", """echo '{"Username": "someone", "Secret": "x"}'"""), ("broken", "echo oops")):
        (tmp_path / f"docker-credential-{name}").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / f"docker-credential-{name}").chmod(0o755)
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    responses = []
    with closing(docker.DockerClient(engine.url)) as client:
        client.api.hooks["response"].append(lambda response, **_: responses.append(response))
        with pytest.raises(SetupError, match="could not be built") as failure:  # The engine has no way to a registry.
            image.build_image(client, "base.example/python", print)
    sent = json.loads(base64.urlsafe_b64decode(responses[-1].request.headers["X-Registry-Config"]))
    assert {registry: login.get("Username") for registry, login in sent.items()} == logins
    assert ("credential helper for base.example failed" in str(failure.value)) == complains
