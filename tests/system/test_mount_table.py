import subprocess
import sys

from tests.lab.needs import need_root

PRINT = "from egressgate.proxy.common.mount_table import mount_table as t; print(ascii([m.place.name for m in t()]))"


def test_a_mount_point_may_have_any_name(tmp_path):
    need_root()
    (place := tmp_path / "a\rb c\n- d").mkdir()
    script = 'mount -t tmpfs none "$1" && exec "$2" -c "$3"'
    printed = subprocess.check_output(["unshare", "--mount", "sh", "-c", script, "sh", place, sys.executable, PRINT])
    assert ascii(place.name).encode() in printed
