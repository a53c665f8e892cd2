import pytest
from docker.types import Mount

from egressgate.netpolicy.sandbox.backends.docker.box import require_plain_paths
from egressgate.proxy.common.errors import SetupError


@pytest.mark.parametrize("name", ["a,source=/home", 'a"b', "a\nb"])
def test_a_name_that_podman_would_read_as_more_fields_is_refused(name):
    require_plain_paths([Mount("/workspace/my notes", "/home/a=b", "bind"), Mount("/workspace/.aws", None)])
    for mount in (Mount(f"/workspace/{name}/.env", "/dev/null", "bind"), Mount("/workspace", f"/home/{name}", "bind")):
        with pytest.raises(SetupError, match="Rename it"):
            require_plain_paths([mount])
