"""A home that lasts, on both back ends."""

import secrets

import pytest


@pytest.fixture
def name():
    return f"home-{secrets.token_hex(4)}"


def folder_of(place, name):
    return place.home / ".local/state/egressgate/homes" / name


def test_a_home_lasts_until_it_is_removed_and_holds_nothing_of_the_run(place, name):
    keep = "mkdir -p cache/module && cp /bin/true cache/module && chmod -R a-w cache"
    place.ok("run", "--home", name, "--", "sh", "-c", keep)
    assert [path.name for path in folder_of(place, name).iterdir()] == ["cache"]
    assert place.ok("run", "--home", name, "--", "sh", "-c", "cache/module/true && pwd") == "/home/sandbox\n"
    assert place.ok("run", "--home", f"{name}-2", "--", "ls", "-A") == ""
    assert str(folder_of(place, name)) in place.ok("homes", "list")
    place.ok("homes", "remove", name, f"{name}-2")
    assert not folder_of(place, name).exists()


def test_two_sandboxes_share_a_home_which_cannot_be_removed_meanwhile(place, name):
    place.ok("sandbox", "start", "--name", name, "--home", name)
    try:
        place.ok("run", "--home", name, "--", "sh", "-c", "echo second > note")
        assert place.ok("sandbox", "exec", name, "--", "cat", "note") == "second\n"
        assert "Stop it first" in place.egressgate("homes", "remove", name).stderr
    finally:
        place.ok("sandbox", "stop", name)
    assert (folder_of(place, name) / "note").read_text() == "second\n"


def test_no_sandbox_gets_a_home_as_a_folder_and_nothing_is_mounted_in_one(place, name):
    place.ok("run", "--home", name, "--", "sh", "-c", "mkdir inner")
    for folder in (folder_of(place, name) / "inner", folder_of(place, name), place.home / ".local/state"):
        result = place.egressgate("run", "--mount", f"{folder}:/data", "--", "echo", "ran")
        assert (result.stdout, "keep in their homes" in result.stderr) == ("", True)
    result = place.egressgate("run", "--home", name, "--mount", ".:/home/sandbox/inner", "--", "echo", "ran")
    assert (result.stdout, "inside a lasting home" in result.stderr) == ("", True)


def test_a_login_shell_keeps_its_path(box):
    plain, login = (box.exec(["sh", flags, "echo $PATH"]).stdout.strip() for flags in ("-c", "-lc"))
    assert login.startswith(plain)
