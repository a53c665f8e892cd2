"""A sandbox that holds no real key uploads to S3, calls an OAuth API and pushes with an App's token."""

import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from tests.lab import s3 as lab
from tests.lab.issuers import Mint, guarded_by
from tests.lab.needs import need_programs
from tests.lab.origins import server_context
from tests.lab.process import policy_text, rule
from tests.lab.smart_git import GitHandler
from tests.system.sandboxes.conftest import user  # noqa: F401

pytestmark = pytest.mark.xdist_group("s3")


def test_a_sandbox_does_all_three_and_never_sees_a_secret(s3, user, web, dns, tmp_path, cleanup):  # noqa: F811
    need_programs("bwrap", "git")
    login, github = cleanup.enter_context(closing(Mint(life=4))), cleanup.enter_context(closing(Mint()))
    seed = "git init -q -b main a; git -C a -c user.name=a -c user.email=a@b.test commit -q --allow-empty -m First"
    subprocess.run(["sh", "-ec", f"{seed}; git clone -q --bare a acme/app.git"], cwd=tmp_path, check=True)
    api = web(handler=guarded_by(login), tls=server_context("api.test"))
    code = web(tmp_path, guarded_by(github, GitHandler), tls=server_context("git.test"))
    git = {"repos": ["acme/app"], "push": ["refs/heads/agent/**"]}
    rules = [
        rule(lab.HOST, lab.PORT, credential={"secret": "aws", "sigv4": {"services": ["s3"]}}),
        rule("api.test", api.port, credential={"secret": "api"}),
        rule("git.test", code.port, credential={"secret": "app", "basic": "x-access-token"}, git=git),
    ]
    sources = {"aws": {"aws": {}}, "api": login.oauth2(), "app": github.github_app(user.folder)}
    (user.folder / "egress.yaml").write_text(policy_text(rules))
    (user.folder / "secrets.yaml").write_text(yaml.safe_dump({"secrets": sources}))
    shutil.copy(s3.ca, user.folder)
    (job := user.folder / "job").mkdir()
    shutil.copy(Path(__file__).with_name("keyless_agent.py"), job)
    shutil.copy(lab.program("s5cmd"), job)
    settings = {"SECRETS": "secrets.yaml", "ORIGIN_CA": "ca.pem", "RESOLVER": dns.address}
    variables = {f"EGRESSGATE_{name}": value for name, value in settings.items()} | s3.keys

    places = (f"{each['host']}:{each['port']}" for each in rules)
    run = ("run", "--backend", "process", "--mount", "job:/job", "--env", "AWS_REGION=us-east-1", "--", "python3")
    result = user.egressgate(*run, "/job/keyless_agent.py", *places, "4", CLIENT=login.client_secret, **variables)

    assert result.returncode == 0, result.stderr[-3000:]
    assert "from-a-sandbox" in s3.keys_in("data")
    assert len({seen.headers["Authorization"] for seen in api.requests}) == 2
    assert (tmp_path / "acme/app.git/refs/heads/agent/work").exists()
    seen = result.stdout + result.stderr + (user.folder / "state/audit.jsonl").read_text()
    assert "AWS_SECRET_ACCESS_KEY=added-by-egressgate" in seen
    assert "Bearer REDACTED" in seen
    app_key = (user.folder / "app.pem").read_text().splitlines()[2]
    secrets = [s3.secret, s3.key_id, login.client_secret, app_key, *login.expiries, *github.expiries]
    secrets += [each.headers["Authorization"].split()[1] for each in code.requests]
    assert [secret for secret in secrets if secret in seen] == []
