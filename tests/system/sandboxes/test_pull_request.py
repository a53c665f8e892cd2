"""The README's example: an agent in a real sandbox may open a pull request, and do nothing else."""

import json
import re
import secrets
import shutil
import subprocess
from pathlib import Path

import yaml

from tests.lab.apis import Forge, Models, mcp_server
from tests.lab.keys import fake_key
from tests.lab.origins import CA, server_context
from tests.lab.process import ROOT
from tests.lab.smart_git import GitHandler


def test_an_agent_opens_a_pull_request_and_can_do_nothing_else(user, web, dns, tmp_path, cleanup):
    policy = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    model, tools, code, api = rules = policy["egress"]["allow"]
    seed = "git init -q -b main a; git -C a -c user.name=a -c user.email=a@b.test commit -q --allow-empty -m First"
    subprocess.run(["sh", "-ec", f"{seed}; git clone -q --bare a acme/app.git"], cwd=tmp_path, check=True)
    origins = provider, server, repository, forge = (
        web(handler=Models, tls=server_context(model["host"])),
        cleanup.enter_context(mcp_server(tmp_path, tools["host"], stateless_http=True, json_response=True)),
        web(tmp_path, GitHandler, tls=server_context(code["host"])),
        web(handler=Forge, tls=server_context(api["host"])),
    )
    for rule, origin in zip(rules, origins, strict=True):
        rule |= {"port": origin.port, "resolves_to": ["127.0.0.1"]}
    (user.folder / "egress.yaml").write_text(yaml.safe_dump(policy))
    (user.folder / "hosts").write_text("".join(f"127.0.0.1 {rule['host']}\n" for rule in rules))
    (user.folder / "secrets.yaml").write_text("secrets: {model: {env: MODEL_KEY}, code: {env: CODE_KEY}}")
    CA.cert_pem.write_to_path(user.folder / "origins.pem")
    (user.folder / "job").mkdir()
    shutil.copy(Path(__file__).with_name("scripted_agent.py"), user.folder / "job")
    settings = {"HOSTS_FILE": "hosts", "SECRETS": "secrets.yaml", "ORIGIN_CA": "origins.pem", "RESOLVER": dns.address}
    keys = {"MODEL_KEY": secrets.token_hex(16), "CODE_KEY": secrets.token_hex(16)}

    places = (f"{rule['host']}:{rule['port']}" for rule in rules)
    run = ("run", "--backend", "process", "--mount", "job:/job", "--", "python3", "/job/scripted_agent.py", *places)
    variables = {f"EGRESSGATE_{name}": value for name, value in settings.items()} | keys
    said = json.loads(user.ok(*run, input=fake_key("private_key"), **variables))

    wanted = {"model": "hello", "tool": "read_file ran", "branch": "[new branch]", "pull request": "/pull/1"}
    wanted |= {"main": "! [remote rejected]", "merge": '"errors"', "other tool": '"isError": true'}
    wanted |= {"fetch": "permission_error", "key": "secret_detected"}
    assert {step: said[step] for step, text in wanted.items() if text not in said[step]} == {}

    assert [seen.headers["X-Api-Key"] for seen in provider.requests] == [keys["MODEL_KEY"]]
    assert (server.calls, b"delete_all" in b"".join(server.bodies)) == ([("read_file", "")], False)
    assert [seen.path for seen in repository.requests].count("/acme/app.git/git-receive-pack") == 1
    assert ["createPullRequest" in seen.json["query"] for seen in forge.requests] == [True]
    log = (user.folder / "state/audit.jsonl").read_text()
    refusals = [record for record in map(json.loads, log.splitlines()) if record.get("verdict") == "deny"]
    assert [record.get("secret_kind") or record["operation"] for record in refusals] == [
        *("push:refs/heads/main", "mutation:mergePullRequest", "tool:delete_all", "url:drop.example:443"),
        "private_key",
    ]
    assert not any(key in log + json.dumps(said) for key in keys.values())
