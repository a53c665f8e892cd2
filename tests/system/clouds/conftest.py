from contextlib import ExitStack, closing

import pytest

from tests.lab.namespaces import Namespace
from tests.lab.s3 import S3


@pytest.fixture(scope="module")
def s3_and_its_network(tmp_path_factory):
    with closing(Namespace()) as network, ExitStack() as stack:
        with network.entered():
            server = S3(tmp_path_factory.mktemp("s3"), stack)
        yield server, network


@pytest.fixture(autouse=True)
def s3(s3_and_its_network):
    """The test runs in the server's namespace, so no SDK can reach anything else."""
    server, network = s3_and_its_network
    with network.entered():
        yield server
