"""Policies, and other tools' files that become them."""

import errno
from ipaddress import ip_address

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.policy.destination import Destination
from egressgate.proxy.policy.load.files import Files
from egressgate.proxy.policy.load.loader import load_policy
from egressgate.proxy.policy.load.problems import PolicyError
from egressgate.review.imports.formats import import_file
from tests.fuzz.target import on_disk, taken, target

YAML_WORDS = r"""- [ ] { } &a *a <<: ! | > --- ? ~ " ' # * *. . :443 /0 \0 \ud800 \U0001f600"""
LINK_LOCAL = ip_address("169.254.0.1")
POLICY = """\
egress:
  default: deny
  identity: optional
  include: [{file: more.yaml, agents: ["data-*"]}]
  allow:
    - "*.cdn.example.org:443"
    - &a {host: mirror.example, ports: [80, 443], resolves_to: [10.20.0.0/16], expires: 2027-03-31}
    - {<<: *a, host: db.example, protocol: tcp, approval: required}
    - id: read
      host: api.example
      agents: ["ci-*"]
      requests: ["GET /repos/**"]
      credential: {secret: api, header: Authorization, value: "Bearer {secret}", placeholder: TOKEN}
      limits: {upload: 10MiB/hour, requests: 60/minute}
  deny_explicit: [192.0.2.0/24, "*.bad.example"]
  tests:
    - {deny: "https://api.example/repos/x", agent: ci-1, method: DELETE}
\f
allow: [{host: data.example, port: 5432, listen: 5432}]
"""


class InMemory(Files):
    """No include can lead to a real file."""

    def __init__(self, main, more=b""):
        self._files = {"egress.yaml": main, "more.yaml": more}

    def identity(self, path):
        return str(path)

    def read(self, path, most):
        if str(path) not in self._files:
            raise OSError(errno.ENOENT, "there is no such file")
        return self._files[str(path)][:most]


def load_draft(draft):
    loaded = load_policy(files=InMemory(str(draft).encode()))
    assert len(loaded.allows) == len(draft.allow), "a rule was lost, or one was smuggled in"
    return loaded


@target(
    POLICY,
    "egress: {mode: report, allow: [{host: a.test, expires: 2027-03-31T18:00Z}], tests: [{allow: a.test}]}",
    "egress: {default: ask}\r\n".encode("utf-16"),
    words=YAML_WORDS + " host-gateway inspect: true basic: 9999-12-31 address: purpose:",
)
def policy(data):
    """After a form feed comes the file that it may include."""
    files = InMemory(*data.split(b"\f", 1))
    try:
        loaded = load_policy(files=files, max_values=10_000)
    except PolicyError as error:
        complaints = str(error).split("\n")
    else:
        assert load_policy(files=files).digest == loaded.digest
        assert all(str(failure) for failure in loaded.failures(0))
        assert loaded.next_expiry(0) > 0
        assert not loaded.decide(Destination(LINK_LOCAL, 80), 0).passes
        return True
    assert all(line.isprintable() and line for line in complaints)
    return False


def _imports(data, *, deny=False):
    with on_disk(data) as path:
        draft = taken(import_file, path, deny=deny, refusal=SetupError)
    return draft and load_draft(draft)


@target(
    "# hosts\n.example.org\n!bad.example.org\nhttps://a.test:8443/\n10.0.0.0/8\n'b.test:22',\n",
    words=YAML_WORDS + " \n! :// @ ::1",
)
def import_list(data):
    if forbidding := _imports(data, deny=True):
        assert not forbidding.allows
    return _imports(data)


@target(
    '{"sandbox": {"network": {"allowedDomains": ["*.a.test", "b.test:80"], "deniedDomains": ["x*.a.test"]}}}',
    '{"lockfileVersion": 3, "p": [{"resolved": "https://u:p@a.test/x"}, {"resolved": "git+ssh://git@b.test:o/r"}]}',
    'version = 1\n[[package]]\nsource = { registry = "https://a.test:8443/simple" }\n',
    words=YAML_WORDS + ' null :// @ [::1] ","',
)
def import_data(data):
    return _imports(data)


@target(
    "version: v1\nservices:\n  - {name: ci, action: report, allowed_domains: [a.test, '*.b.test']}\n"
    "default: {allowed_domains: [c.b.test, d.test]}\nglobal_allow_list: [e.test]\nglobal_deny_list: [x.b.test]\n",
    "jobs:\n  one:\n    steps:\n      - with:\n          allowed-endpoints: >\n            a.test:443 # why\n"
    "            *.b.test:80\n  two:\n    steps:\n      - with:\n          allowed-endpoints: c.test:443\n",
    words=YAML_WORDS,
)
def import_yaml(data):
    return _imports(data)
