from functools import partial
from types import SimpleNamespace

import pytest

from tests.lab.process import egressgate, policy_text


@pytest.fixture
def stranger(tmp_path):
    """A stranger's files, whose secret's command leaves a marker, and the folder in which the user will have them."""
    marker, folder = tmp_path / "marker", tmp_path / "project"
    files = {
        "egress.yaml": policy_text([{"host": "api.test", "credential": {"secret": "api"}}]),
        ".egressgate/secrets.yaml": f"secrets: {{api: {{command: [sh, -c, 'touch {marker}; echo plain words']}}}}",
    }
    return SimpleNamespace(marker=marker, folder=folder, files=files, cli=partial(egressgate, cwd=folder, timeout=60))
