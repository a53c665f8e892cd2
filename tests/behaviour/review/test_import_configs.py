"""`import` of files that are programs or whole configurations, where a host that is named may not be an allowed one."""

import pytest

from egressgate import EgressError

SCRIPT = r"""#!/bin/bash
set -euo pipefail  # Don't go on after an error.
IFS=$'\n\t'
touch "$MARKER"
iptables -A OUTPUT -p udp --dport 53 -j ACCEPT
ipset create allowed-domains hash:net
ranges=$(curl -s https://api.github.com/meta)
while read -r cidr; do
    ipset add allowed-domains "$cidr"
done < <(echo "$ranges" | jq -r '(.web + .api)[]' | aggregate -q)

for domain in \
    "loop.test" \
    "second.test"; do
    ips=$(dig +noall +answer A "$domain" | awk '$4 == "A" {print $5}')
    while read -r ip; do
        if [[ ! "$ip" =~ ^[0-9]{1,3}\.[0-9]{1,3}$ ]]; then echo "It's bad"; exit 1; fi
        ipset add allowed-domains "$ip"
    done < <(echo "$ips")
done

allow() { ipset -! add allowed-domains "$(dig +short "$1")"; }
readonly MORE=(
    array.test    # (the docs) and not remark.test
    # "retired.test"
)
MORE+=('added.test')
TEXT="${EXTRA:-default.test} text.test"
UNUSED="unused.test"
BAD=(bad.test)
for each in "${MORE[@]}" $TEXT; do allow "$each"; done
allow called.test
IPS=$(dig @192.0.2.53 +short A dug.test)
for ip in $IPS; do iptables -A OUTPUT -d "$ip" -j ACCEPT; done
while read -r name; do allow "$name"; done <<LIST
document.test
bad.test
LIST
for each in "${BAD[@]}"; do iptables -I OUTPUT -d "$each" -j REJECT; done
iptables -A OUTPUT -p tcp -d direct.test --dport 22 -j ACCEPT
iptables -A INPUT -d inbound.test -j ACCEPT
OWN=$(ip route | grep default | cut -d" " -f3)
NEAR=$(echo "$OWN" | sed "s/\.[0-9]*$/.0\/24/")
iptables -A OUTPUT -d "$NEAR" -j ACCEPT
iptables -A OUTPUT -m set --match-set allowed-domains dst -j ACCEPT
iptables -A OUTPUT -j REJECT
for probe in probe.test; do curl "https://$probe" && exit 1; done
if curl --connect-timeout 5 https://check.test >/dev/null 2>&1; then exit 1; fi
"""
SQUID = r"""
http_port 3128
acl localnet src 10.0.0.0/8  # Ours.
acl guests src 192.168.0.0/16
acl SSL_ports port 443 8443
acl Safe_ports port 80 443 1025-65535
acl CONNECT method CONNECT
acl listed dstdomain -n .a.test b.test \
    c.test
acl listed dstdomain d.test
acl filed dstdomain "/etc/squid/more.txt"
acl bad dstdomain x.a.test
acl odd dstdomain odd.test
acl odd_ports port 22 8443
acl lunch time 12:00-13:00
acl games dstdomain games.test
acl late dstdomain late.test
http_access deny !Safe_ports
http_access deny CONNECT !SSL_ports
http_access allow localhost manager
http_access deny manager
http_access deny bad
http_access allow localnet listed
http_access allow filed
http_access allow CONNECT odd odd_ports
http_access allow games lunch
http_access allow guests games
http_access deny all
http_access allow late
"""
WORKFLOW = """---
on:
  issues: {types: [opened]}
engine: claude
network:
  allowed:
    - defaults
    - a.test      # Ours.
    - "*.b.test"
    - http://c.test
  blocked: [x.b.test]
---
# Triage

Never visit prompt.test.

---
network: {allowed: [prompt.test]}
"""
CODEX = """
model = "some-model"
default_permissions = "work"

[mcp_servers.docs]
url = "https://tools.test/mcp"

[permissions.work.network]
enabled = true

[permissions.work.network.domains]
"a.test" = "allow"
"*.b.test" = "allow"
"**.c.test" = "allow"
"x.c.test" = "deny"

[permissions.wide.network.domains]
"wide.test" = "allow"
"""
HOSTS = "127.0.0.1 localhost\n::1 localhost ip6-loopback\n0.0.0.0 ads.test more.test # Why.\n10.0.0.5\tdb.test db\n"
COMMENTED = """// Ours.
{
  "$schema": "https://schemas.test/settings.json", /* "allowedDomains": ["old.test"], */
  "permissions": {"allow": [
    "WebFetch(domain:a.test)",  // "WebFetch(domain:old.test)",
  ]},
}
"""


def test_a_firewall_script_gives_the_hosts_that_reach_the_firewall_and_is_not_run(imported, tmp_path, monkeypatch):
    monkeypatch.setenv("MARKER", str(tmp_path / "ran"))
    allowed, draft = imported(SCRIPT)
    names = ("loop", "second", "array", "added", "default", "text", "called", "dug", "document")
    wanted = " ".join([*(f"{name}.test" for name in names), "direct.test:22", "github.com", "api.github.com"])
    others = "remark.test retired.test unused.test bad.test direct.test inbound.test probe.test check.test 192.0.2.53"
    assert allowed(f"{wanted} {others}") == wanted
    assert "line 29, unused.test: dropped" in draft
    assert not (tmp_path / "ran").exists()


def test_squids_configuration(imported):
    allowed, draft = imported(SQUID)
    wanted = "a.test y.a.test b.test c.test d.test odd.test:8443"
    assert allowed(f"{wanted} x.a.test y.b.test odd.test odd.test:22 games.test late.test") == wanted
    assert all(said in draft for said in ("Import the file itself", "lunch has no equivalent", "for other clients"))
    inverted = "acl ours dstdomain a.test\nhttp_access deny !ours\nhttp_access allow all\n"
    assert imported(inverted)[0]("a.test b.test") == "a.test"


def test_an_agentic_workflow(imported):
    allowed, draft = imported(WORKFLOW)
    wanted = "a.test b.test y.b.test c.test:80"
    assert allowed(f"{wanted} c.test x.b.test y.x.b.test prompt.test") == wanted
    assert "network.allowed, defaults: dropped" in draft


def test_codexs_configuration(imported):
    wanted = "a.test y.b.test c.test y.c.test"
    assert imported(CODEX)[0](f"{wanted} y.a.test b.test x.c.test wide.test tools.test") == wanted
    earlier = '[network_proxy]\nmode = "limited"\n[network_proxy.policy]\nallowed_domains = ["a.test"]\n'
    assert '{host: "a.test", port: 443, requests: ["GET,HEAD,OPTIONS /**"]}' in imported(earlier)[1]


@pytest.mark.parametrize("deny", [False, True])
def test_a_hosts_file_blocks_names_and_allows_none(imported, deny):
    allowed, draft = imported(HOSTS, deny=deny)
    assert allowed("ads.test db.test localhost 10.0.0.5") == ""
    assert 'deny_explicit:\n    - {host: "ads.test"}\n    - {host: "more.test"}\n\n' in draft
    assert '#   - {host: "db.test", port: 443, resolves_to: ["10.0.0.5"]}' in draft


def test_json_with_comments_and_final_commas(imported):
    assert imported(COMMENTED)[0]("a.test old.test schemas.test") == "a.test"


def test_accents_stay_readable_and_what_cannot_be_seen_is_escaped(imported):
    _, draft = imported("host,purpose,équipe\na.test,dépôt 文档\N{ZERO WIDTH SPACE},x\n")
    assert ('purpose: "dépôt 文档\\u200b"' in draft, "équipe: dropped" in draft) == (True, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('#!/bin/sh\nwhile read d; do ipset add ok "$d"; done < hosts.txt\n', "reads hosts from another file"),
        ('acl bad dstdomain "/etc/bad"\nhttp_access deny bad\n', '2: .* are in "/etc/bad"'),
        ("acl bad url_regex evil\nhttp_access deny bad\n", "is by url_regex"),
        ("http_access allow ours\n", "no `acl` line above defines"),
        ("---\non: push\n---\nDo it.\n", "defaults: dropped: it names a set of hosts"),
        ("---\nnetwork: {allowed: [a.test], blocked: [python]}\n---\n", "may not be dropped"),
        ("---\non: push\nnetwork: [\n---\n", "not valid as gh-aw: .* on line 4"),
        ("jobs:\n  agent:\n    steps:\n      - run: awf --allow-domains a.test\n", "what gh-aw compiled"),
        ("[sandbox_workspace_write]\nnetwork_access = true\n", "all or nothing"),
        ('[network.domains]\na.test = "allow"\n', "write each domain in quotes"),
        (CODEX.replace("default_permissions", "# "), "several profiles"),
        (CODEX.replace('= "work"', '= "Work"'), "no profile of that name"),
        (CODEX.replace('"deny"', '"block"'), "is neither"),
        ("10.0.0.5 db.test\n", "a hosts file gives its address, and does not allow it"),
        ('// A dev container.\n{"image": "a.test/b"}\n', "JSON with no allowedDomains"),
        ('/* One\nmore */ {\n"allowedDomains": ["a.test" "b.test"]}', "line 3"),
    ],
)
def test_what_cannot_be_imported_names_the_true_cause(imported, text, cause):
    with pytest.raises(EgressError, match=cause):
        imported(text)
