"""What the wheel, the sdist and a git URL deliver."""

import ast
import os
import re
import shutil
import sys
import tarfile
from importlib.metadata import PathDistribution, packages_distributions
from zipfile import ZipFile

import egressgate
from egressgate.netpolicy.docker import image
from tests.lab.process import ROOT
from tests.system.package.installing import build, succeed


def metadata_of(installation):
    return PathDistribution(installation.site / f"egressgate-{egressgate.__version__}.dist-info").metadata


def test_a_git_url_and_a_wheel_install_identical_files(from_wheel, from_git):
    assert from_git.files == from_wheel.files, "Does a new file need `git add`?"


def test_every_source_and_data_file_is_inside(from_wheel, repository):
    places = {"egressgate": "", "netpolicy": "egressgate/", "proxy": "egressgate/"}
    places |= dict.fromkeys(("compose", "requirements/runtime.lock"), "egressgate/netpolicy/data/")
    expected = {
        prefix + name
        for source, prefix in places.items()
        for name in succeed("git", "ls-files", source, cwd=repository).splitlines()
        if not (repository / name).is_symlink()
    }
    assert {name for name in from_wheel.files if ".dist-info/" not in name} == expected
    assert {"egressgate/py.typed", "egressgate/netpolicy/data/compose/seccomp.json"} <= expected


def test_the_wheel_has_one_package_and_nothing_else(wheel):
    stem = f"egressgate-{egressgate.__version__}"
    with ZipFile(wheel) as archive:
        names = archive.namelist()
    assert len(names) == len(set(names))
    others = [name for name in names if not name.startswith(("egressgate/", f"{stem}.dist-info/"))]
    assert others == []


def test_the_sdist_builds_the_same_wheel(wheel, tmp_path):
    with tarfile.open(build(ROOT, "sdist", tmp_path / "sdist")) as sdist:
        assert [entry.name for entry in sdist if not entry.isfile()] == []
        sdist.extractall(tmp_path / "unpacked", filter="data")
    (project,) = (tmp_path / "unpacked").iterdir()
    assert build(project, "wheel", tmp_path / "wheel").read_bytes() == wheel.read_bytes()


def test_a_state_folder_left_by_the_example_is_not_shipped(repository, tmp_path):
    project = shutil.copytree(
        repository, tmp_path / "project", symlinks=True, ignore=shutil.ignore_patterns(".git", "tests")
    )
    (project / "compose/example/.egressgate").mkdir()
    (project / "compose/example/.egressgate/ca.key").write_text("private")
    with ZipFile(build(project, "wheel", tmp_path / "wheel")) as wheel:
        example = [name for name in wheel.namelist() if "compose/example/" in name]
    assert example
    assert not [name for name in example if "ca.key" in name]


def test_the_licence_is_declared_and_inside(from_wheel):
    assert metadata_of(from_wheel)["License-Expression"] == "MIT"
    (licence,) = from_wheel.site.glob("egressgate-*.dist-info/licenses/LICENSE")
    assert licence.read_text().startswith("MIT License\n\nCopyright (c) The egressgate authors\n")


def test_every_import_is_a_declared_dependency(from_wheel):
    """Imports inside functions count too, and it is not enough that another dependency brings the library along."""

    def canonical(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-").replace(".", "-")

    imported = set()
    for name in filter(lambda name: name.endswith(".py"), from_wheel.files):
        for node in ast.walk(ast.parse((from_wheel.site / name).read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    declared = set(map(canonical, metadata_of(from_wheel).get_all("Requires-Dist")))
    providers = {**packages_distributions(), "iptc": ["python-iptables"]}  # The extra may not be installed.
    providers |= {"backports": ["backports.zstd"], "compression": ["backports.zstd"]}  # Python 3.14 has its own.
    # deepagents_code is the program that loads a plug-in of ours, and is imported only when it does.
    libraries = imported - sys.stdlib_module_names - {"egressgate", "deepagents_code"}
    assert "mitmproxy" in libraries
    assert {name for name in libraries if declared.isdisjoint(map(canonical, providers.get(name, ())))} == set()


def test_the_image_gets_files_where_an_installer_made_links(from_wheel, tmp_path, monkeypatch):
    shutil.copytree(from_wheel.site / "egressgate", tmp_path / "egressgate", copy_function=os.symlink)
    monkeypatch.setattr(image, "PACKAGE", tmp_path / "egressgate")
    with tarfile.open(fileobj=image._context()) as context:
        assert context.getmember("egressgate/__main__.py").isfile()
        assert context.getmember("proxy/__init__.py").isfile()
        assert [entry.name for entry in context if entry.issym()] == []
