import pytest

from egressgate import load_policy


@pytest.fixture
def load(tmp_path):
    def load(text, **limits):
        path = tmp_path / "egress.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_policy(path, **limits)

    return load
