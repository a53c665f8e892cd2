"""A project's compose file from the first release gets the guard's narrower mount, and keeps everything else."""

import pytest
import yaml

from egressgate.netpolicy.docker.upgrade import narrow_guard_mount
from egressgate.proxy.common.errors import SetupError
from tests.lab.process import ROOT

RELEASED = (ROOT / "tests/system/docker/released/egressgate.compose.yaml").read_text()
WIDE = '{type: bind, source: "./.egressgate", target: /state, read_only: true}'
NARROW = '{type: bind, source: "./.egressgate/guard", target: /state/guard, read_only: true}'


@pytest.fixture
def file(tmp_path):
    return tmp_path / "egressgate.compose.yaml"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (WIDE, NARROW),
        ("./.egressgate:/state:ro  # short", "./.egressgate/guard:/state/guard:ro  # short"),
        ("'${STATE:-./état}:/state'", "'${STATE:-./état}/guard:/state/guard'"),
        (
            "target: /state  # block\n        type: bind\n        source: /srv/state",
            "target: /state/guard  # block\n        type: bind\n        source: /srv/state/guard",
        ),
        (f"/srv/statements:/statements\n      - {WIDE}", f"/srv/statements:/statements\n      - {NARROW}"),
    ],
    ids=["as written", "short form", "variable", "block form", "another volume"],
)
@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["unix", "windows"])
def test_only_that_mount_changes_and_only_once(file, before, after, save):
    def with_mount(mount):
        return save("# Ours, née 2026.\n" + RELEASED.replace(WIDE, mount)).encode()

    file.write_bytes(with_mount(before))
    file.chmod(0o640)
    assert [narrow_guard_mount(file), narrow_guard_mount(file)] == [True, False]
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (with_mount(after), 0o640)


def test_a_file_that_a_tool_has_rewritten(file):
    file.write_text(yaml.safe_dump(yaml.safe_load(RELEASED)))
    assert narrow_guard_mount(file)
    assert yaml.safe_load(file.read_text()) == yaml.safe_load(RELEASED.replace(WIDE, NARROW))


def test_a_mount_that_is_shared_with_the_proxy_is_left_for_its_owner(file):
    proxys = '{type: bind, source: "./.egressgate", target: /state}'
    file.write_text(text := RELEASED.replace(proxys, f"&state {proxys}").replace(WIDE, "*state"))
    with pytest.raises(SetupError, match="add /guard to both the source and the target"):
        narrow_guard_mount(file)
    assert file.read_text() == text
