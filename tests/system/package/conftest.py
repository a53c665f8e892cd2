"""One installation from a wheel and one from a git URL serve all of these tests."""

from pathlib import Path

import pytest

from tests.lab.process import ROOT
from tests.system.package.installing import Installation, build, commit_tracked_files


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.xdist_group("package"))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("package")


@pytest.fixture(scope="session")
def wheel(folder):
    return build(ROOT, "wheel", folder / "wheel")


@pytest.fixture(scope="session")
def repository(folder):
    return commit_tracked_files(folder / "repository")


@pytest.fixture(scope="session")
def from_wheel(folder, wheel):
    return Installation(folder / "from-wheel", wheel, folder / "cache")


@pytest.fixture(scope="session")
def from_git(folder, repository):
    return Installation(folder / "from-git", f"git+{repository.as_uri()}", folder / "cache")
