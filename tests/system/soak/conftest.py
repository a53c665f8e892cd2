import pytest

from tests.system.soak.rig import Rig
from tests.system.soak.scale import LONG


@pytest.fixture
def soak(prepare, dns, cleanup):
    """Starts a proxy under load. The test ends with `settle`."""
    return lambda **settings: Rig(prepare, dns, cleanup, **settings)


@pytest.fixture
def settle(request, capsys):
    def settle(rig):
        figures = rig.settle()
        if LONG:
            with capsys.disabled():
                print(f"\n{request.node.name}: {figures}")

    return settle
