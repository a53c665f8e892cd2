"""The integrations' frameworks and botocore are optional."""

import subprocess
from importlib.metadata import PathDistribution

import pytest

from tests.lab.process import clean_environment, egressgate, policy_text


@pytest.mark.parametrize(
    ("group", "extra", "framework"),
    [("inspect_ai", "inspect", "inspect-ai"), ("deepagents_code.sandbox_providers", "deepagents", "deepagents")],
)
def test_without_its_extra_a_provider_names_the_fix(from_wheel, tmp_path, group, extra, framework):
    (package,) = map(PathDistribution, from_wheel.site.glob("egressgate-*.dist-info"))
    (requirement,) = (line for line in package.requires if line.startswith(framework))
    assert requirement.endswith(f"; extra == '{extra}'")

    (entry,) = package.entry_points.select(group=group)
    command = [from_wheel.python, "-c", f"import {entry.module}"]
    result = subprocess.run(command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True)
    assert result.stderr.endswith(f". Install `egressgate[{extra}]`.\n")


def test_without_botocore_an_aws_secret_names_the_extra(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['botocore'] = None")
    (tmp_path / "egress.yaml").write_text(policy_text())
    (tmp_path / "secrets.yaml").write_text("secrets: {cloud: {aws: {}}}")
    result = egressgate("check", "--secrets", "--state-dir", ".", cwd=tmp_path, PYTHONPATH=tmp_path)
    assert result.returncode == 1
    assert "pip install 'egressgate[aws]'" in result.stdout
