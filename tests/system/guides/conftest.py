import shutil
from contextlib import closing

import pytest

from tests.lab.needs import need_programs
from tests.lab.process import clean_environment
from tests.lab.unprivileged import as_user
from tests.system.agents.conftest import desk  # noqa: F401 - It is a fixture.
from tests.system.guides.reader import Reader
from tests.system.sandboxes.conftest import users_folder


@pytest.fixture
def read(namespace, tmp_path, cleanup):
    """Opens a page for a user without root, in an empty folder, on a machine whose only network is loopback."""

    def read(page, replace=(), **variables):
        need_programs("setpriv", "curl", "git")
        folder, home = users_folder(), users_folder()
        cleanup.callback(shutil.rmtree, folder)
        cleanup.callback(shutil.rmtree, home)
        environment = clean_environment(HOME=home, **variables)
        return cleanup.enter_context(closing(Reader(page, as_user("bash"), folder, environment, tmp_path, replace)))

    return read
