"""What a sandbox reaches although its programs do not ask the proxy: services on the host, and SSH remotes."""

import subprocess

import pytest

from egressgate import Sandbox
from egressgate.netpolicy.docker.deployment import Deployment
from tests.lab.endpoints import HOST
from tests.lab.image import BASE
from tests.lab.needs import need_programs
from tests.lab.origins import CA, echo, server_context
from tests.lab.ports import free_port
from tests.lab.process import policy_text, raw, rule
from tests.lab.smart_git import GitHandler
from tests.lab.stack import ORIGIN
from tests.lab.waiting import eventually

TALK = 'exec 3<>"/dev/tcp/$0/$1"; echo hello >&3; head -1 <&3'


def sandbox(proxy, **settings):
    need_programs("bwrap")
    return Sandbox(backend="process", agent="worker", policy=proxy.policy, state_dir=proxy.state, **settings)


def answers(box, host, port):
    return box.exec(["bash", "-ec", TALK, host, str(port)], timeout=20).stdout == "hello\n"


def test_allowed_services_are_at_their_usual_addresses_and_on_record(start, tcp, tmp_path):
    local, numbered, named, others, unlisted = (tcp(echo) for _ in range(5))
    listen = free_port()
    rules = [raw("localhost", local), f"127.0.0.1:{numbered.port}", raw("db.test", named, listen=listen)]
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 localhost db.test\n")
    proxy = start([*rules, raw("localhost", others, agents=["another"])], hosts_file=hosts)
    with sandbox(proxy).start() as box:
        assert answers(box, "localhost", local.port)
        assert answers(box, "127.0.0.1", numbered.port)
        assert answers(box, "db.test", named.port)
        assert answers(box, "db.test", listen)
        assert answers(box, "127.0.0.1", listen)
        assert not answers(box, "localhost", others.port)
        assert not answers(box, "localhost", unlisted.port)
    assert (others.connections, unlisted.connections) == (0, 0)
    seen = [(each["agent"], each["host"], each["port"], each["verdict"]) for each in proxy.records()]
    places = [("localhost", local.port), ("127.0.0.1", numbered.port), *[("db.test", named.port)] * 3]
    assert seen == [("worker", *place, "allow") for place in places]


def test_the_gate_still_decides_on_each_connection(start, tcp):
    service = tcp(echo)
    proxy = start([f"127.0.0.1:{service.port}"], deny=["127.0.0.0/8"])
    with sandbox(proxy).start() as box:
        assert not answers(box, "127.0.0.1", service.port)
        assert [refusal.reason for refusal in box.refusals()] == ["explicit_deny"]
    assert service.connections == 0


def test_services_follow_the_policy_while_the_sandbox_runs(start, tcp):
    first, second, taken = tcp(echo), tcp(echo), free_port()
    proxy = start([f"127.0.0.1:{first.port}"])
    serve = "import socket, sys, time; s = socket.create_server(('127.0.0.1', int(sys.argv[1]))); print(flush=True)"
    with sandbox(proxy).start() as box:
        box.exec(["bash", "-c", f'read < <(python3 -c "{serve}; time.sleep(60)" {taken})'])
        proxy.reload(policy_text([f"127.0.0.1:{second.port}", f"127.0.0.1:{taken}"]))
        eventually(lambda: answers(box, "127.0.0.1", second.port))
        assert box.exec(["python3", "-c", serve, str(first.port)]).exit_code == 0
        assert f"port {taken}: something in the sandbox has that port" in box.warnings[-1]
        proxy.stop()
        proxy.settings["admin"] = f"127.0.0.1:{proxy.admin_port}"
        proxy.start()
        eventually(lambda: answers(box, "127.0.0.1", second.port))
    assert first.connections == 0


def test_a_user_without_root_reaches_a_port_below_1024(namespace, user, tcp):
    service = tcp(echo, port=389)
    (user.folder / "egress.yaml").write_text(policy_text(["127.0.0.1:389"]))
    assert user.ok("run", "--backend", "process", "--", "bash", "-ec", TALK, "127.0.0.1", "389") == "hello\n"
    assert service.connections == 1


@pytest.fixture
def forge(user, web, dns, tmp_path):
    """A git server, and a project of the user's whose policy has a `git` rule for it."""
    seed = "git init -q -b main a; git -C a -c user.name=a -c user.email=a@b.test commit -q --allow-empty -m First"
    subprocess.run(["sh", "-ec", f"{seed}; git clone -q --bare a acme/app.git"], cwd=tmp_path, check=True)
    origin = web(tmp_path, GitHandler, tls=server_context(HOST))
    git = {"repos": ["acme/app"], "push": ["refs/heads/agent/**"]}
    (user.folder / "egress.yaml").write_text(policy_text([rule(HOST, origin.port, git=git)]))
    (user.folder / "hosts").write_text(f"127.0.0.1 {HOST}\n")
    CA.cert_pem.write_to_path(user.folder / "origins.pem")
    settings = {"HOSTS_FILE": "hosts", "ORIGIN_CA": "origins.pem", "RESOLVER": dns.address}
    user.environment |= {f"EGRESSGATE_{name}": value for name, value in settings.items()}
    return origin


def test_ssh_remotes_go_through_https_and_the_branch_rule(user, forge, tmp_path):
    setup = f"""
        mkdir -p ~/.ssh/more; echo 'Include more/*' > ~/.ssh/config
        printf 'Host w work\\n  HostName={HOST}\\n' > ~/.ssh/more/a
        git config --global user.name Me; git config --global user.email me@b.test
        git init -q -b main app; git -C app remote add origin ssh://org-7@{HOST}:2222/acme/app.git
    """
    assert user.run("sh", "-ec", setup).returncode == 0
    before = (user.folder / "app/.git/config").read_bytes()
    starts = (f"git@{HOST}:", f"ssh://git@{HOST}/", f"ssh://git@{HOST}:22/", "work:", "git@w:/")
    script = f"""
        for start in {" ".join(starts)}; do git ls-remote ${{start}}acme/app.git main | cut -f2; done
        git pull -q origin main; git commit -q --allow-empty -m Mine; git push -q origin HEAD:agent/a
        git push origin HEAD:main 2>&1 | grep -o 'remote rejected'; git log -1 --format=%an; git config own.setting
    """
    own = ("-e", "GIT_CONFIG_COUNT=1", "-e", "GIT_CONFIG_KEY_0=own.setting", "-e", "GIT_CONFIG_VALUE_0=kept")
    run = ("run", "--backend", "process", "--workspace", "app:rw", "--home", "dev", *own, "--")
    said = user.ok(*run, "sh", "-ec", script).splitlines()
    assert said == [*["refs/heads/main"] * len(starts), "remote rejected", "Me", "kept"]
    refs = ["git", "-C", tmp_path / "acme/app.git", "for-each-ref", "--format=%(refname:short) %(subject)"]
    assert subprocess.check_output(refs, text=True).splitlines() == ["agent/a Mine", "main First"]
    assert (user.folder / "app/.git/config").read_bytes() == before
    home = user.home / ".local/state/egressgate/homes/dev"
    assert [path for path in home.rglob("*") if not (path.is_symlink() or path.is_dir())] == []


def test_a_host_that_may_be_reached_by_ssh_keeps_its_ssh_remotes(start):
    git = {"repos": ["acme/app"]}
    proxy = start([{"host": "both.test", "git": git}, "both.test:22", {"host": "https.test", "git": git}])
    script = "for host in both https; do git ls-remote --get-url git@$host.test:acme/app; done"
    said = sandbox(proxy).run(["sh", "-ec", script]).stdout
    assert said.split() == ["git@both.test:acme/app", "https://https.test/acme/app"]


@pytest.mark.xdist_group("docker")
@pytest.mark.timeout(400)
def test_ssh_remotes_are_rewritten_on_docker_too(stack, cleanup):
    def enforce(*rules):
        (stack.folder / "egress.yaml").write_text(policy_text(rules))
        eventually(lambda: Deployment.find().admin.get("policy")["allows"] == len(rules), 30)

    cleanup.callback(enforce, ORIGIN)
    enforce(ORIGIN, {"host": "code.test", "git": {"repos": ["acme/app"]}})
    script = "git ls-remote --get-url git@code.test:acme/app; cat .pki/nssdb/pkcs11.txt"
    said = Sandbox(BASE, home="docker").run(["sh", "-ec", script]).stdout
    assert (said.splitlines()[0], "/etc/egressgate" in said) == ("https://code.test/acme/app", True)
