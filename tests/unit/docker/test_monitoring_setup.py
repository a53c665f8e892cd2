"""What `up --monitoring` checks and writes, as far as that needs no Docker."""

import os
import re
import tempfile
from pathlib import Path

import pytest
import yaml

from egressgate.netpolicy.docker import dashboards
from egressgate.netpolicy.docker.users import User
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir
from tests.lab.process import ROOT, egressgate, policy_text

ME = User(os.geteuid(), os.getegid())


def test_a_compose_file_without_the_services_is_an_error_that_names_the_fix(tmp_path):
    compose = yaml.safe_load(re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", (ROOT / "compose/compose.yaml").read_text()))
    for name in dashboards.SERVICES:
        del compose["services"][name]
    (tmp_path / "egressgate.compose.yaml").write_text(yaml.safe_dump(compose))
    (tmp_path / "egress.yaml").write_text(policy_text())
    no_engine = {"cwd": tmp_path, "DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    result = egressgate("up", "--monitoring", **no_engine)
    fix = "egressgate init --compose --network egressgate --subnet 10.213.0.0/22 --admin 127.0.0.1:9128"
    assert (result.returncode, fix in " ".join(result.stderr.split())) == (2, True), result.stderr
    assert "Prometheus" not in egressgate("up", **no_engine).stderr


def test_each_stack_keeps_a_password_of_its_own_and_a_weak_one_is_refused(tmp_path):
    def password(state):
        state.create()
        dashboards.prepare_data(state, ME)
        return dashboards.password_file(state).read_text()

    first, second = StateDir(tmp_path / "first"), StateDir(tmp_path / "second")
    assert password(first) == password(first) != password(second)
    dashboards.password_file(first).write_text("admin\n")
    with pytest.raises(SetupError, match="at least 16 characters"):
        password(first)


def test_another_releases_configuration_is_replaced_and_the_data_and_the_users_edits_stay(tmp_path, monkeypatch):
    def install(**files):
        monkeypatch.setattr(dashboards, "_SHIPPED", shipped := Path(tempfile.mkdtemp(dir=tmp_path)))
        for name, text in files.items():
            (shipped / name).write_text(text)
        assert not dashboards.is_configured(state)
        dashboards.configure(state, ME)
        assert dashboards.is_configured(state)

    state, config, data = StateDir(tmp_path), tmp_path / "monitoring/config", tmp_path / "monitoring/prometheus/block"
    dashboards.prepare_data(state, ME)
    install(alerts="first", panels="first", retired="first")
    for path in (config / "alerts", config / "added", data):
        path.write_text("mine")
    assert dashboards.is_configured(state)
    install(alerts="second", panels="second")
    assert {path.name: path.read_text() for path in (*config.iterdir(), data)} == {
        **dict.fromkeys(("alerts", "added", "block"), "mine"),
        "panels": "second",
    }
