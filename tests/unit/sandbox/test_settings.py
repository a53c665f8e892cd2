"""Settings that are refused before anything starts."""

import pytest

from egressgate import EgressError, RunningSandbox, Sandbox
from egressgate.netpolicy.sandbox.settings import parse_mount, parse_ports, with_named_paths


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"backend": "podman"}, "docker or process"),
        ({"timeout": "soon"}, "such as 30s"),
        ({"timeout": float("nan")}, "above zero"),
        ({"memory": "lots"}, "such as 512KiB"),
        ({"cpus": 0}, "above zero"),
        ({"env": {"A=B": "c"}}, "cannot be a variable"),
        ({"publish": "0.0.0.0:80:80"}, "always on 127.0.0.1"),
        ({"publish": [70000]}, "HOSTPORT:PORT"),
        ({"publish": 0}, "HOSTPORT:PORT"),
        ({"publish": ["81:80", "82:80"]}, "twice"),
        ({"mounts": "data"}, "DIR:TARGET"),
        ({"mounts": "data:relative"}, "DIR:TARGET"),
        ({"mounts": "data:/data:wr"}, "DIR:TARGET"),
        ({"mounts": "data:/"}, "needs its own"),
        ({"mounts": "data:/data/../etc/egressgate"}, "needs its own"),
        ({"mounts": "data://proc"}, "needs its own"),
        ({"mounts": "data:/home"}, "needs its own"),
        ({"mounts": "data:/workspace/.git", "workspace": "."}, "overlap"),
        ({"mounts": ["a:/data", "b:/data/"]}, "overlap"),
        ({"workspace": ".", "workspace_mode": "copy"}, "ro, rw, review, direct"),
        ({"workspace": ".", "workspace_mode": "ro", "writable_workspace": True}, "only workspace_mode"),
        ({"workspace": ".", "hide": "../elsewhere"}, r"--hide \.\./elsewhere: there is no such path"),
        ({"workspace": ".", "harmless": "/etc/passwd"}, "--harmless /etc/passwd: there is no such path"),
        ({"hide": "."}, "inside a shared folder"),
    ],
)
def test_a_bad_setting_names_the_fix(settings, complaint):
    with pytest.raises(EgressError, match=complaint):
        Sandbox(**settings).start()


def test_mounts_and_ports_as_people_write_them():
    mount = parse_mount("odd:name:/home/sandbox/.cache/pip/:rw")
    assert (mount.folder.name, mount.target, mount.mode) == ("odd:name", "/home/sandbox/.cache/pip", "rw")
    assert parse_ports(["80", "8080:81", "0:82"]) == {80: 80, 81: 8080, 82: 0}


@pytest.mark.parametrize("name", ["key", "work/data/key", "data/key", "/data/key", "/workspace/data/key", "link"])
def test_a_path_is_hidden_in_every_folder_that_has_it_however_it_is_named(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work/data").mkdir(parents=True)
    (tmp_path / "work/data/key").touch()
    (tmp_path / "work/link").symlink_to("data/key")
    folders = with_named_paths([parse_mount("work:/workspace"), parse_mount("work/data:/data")], [name], [])
    assert [share.hidden for share in folders] == [["data/key"], ["key"]]


@pytest.mark.parametrize("name", ["", "../x", "-x", "a/b", "x" * 41])
def test_a_name_cannot_be_a_path(name):
    with pytest.raises(EgressError, match="cannot be a sandbox's name"):
        RunningSandbox.attach(name)
