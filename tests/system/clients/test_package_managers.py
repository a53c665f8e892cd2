import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.needs import need_programs, unavailable
from tests.lab.process import BIN, ROOT
from tests.lab.registries import Cargo, Npm, PyPI

URL, DENIED = "https://allowed.test", "https://denied.test"


@pytest.fixture
def publish(bench, registry):
    def publish(kind):
        bench.start(origin := registry(kind, "allowed.test", port=443, tls=bench.tls))
        origin.add("sample", "1.0.0")

    return publish


@pytest.mark.parametrize(
    ("row", "install"),
    [
        ("pip", (sys.executable, "-m", "pip", "--isolated", "install", "--disable-pip-version-check", "--retries=1")),
        ("uv", (str(BIN / "uv"), "pip", "install", "--no-config", "--python", sys.executable)),
    ],
    ids=["pip", "uv"],
)
def test_python(bench, publish, row, install):
    publish(PyPI)
    bench.works(*install, "--target=installed", f"--index-url={URL}/simple", "sample")
    assert (bench.folder / "installed/sample.py").read_text() == "version = '1.0.0'\n"
    bench.is_refused(row, *install, "--target=no", f"--index-url={DENIED}/simple", "sample", UV_HTTP_RETRIES="0")


def test_npm(bench, publish):
    publish(Npm)
    (bench.folder / "package.json").write_text("{}")
    install = ("npm", "install", "--no-audit", "--no-update-notifier", "--fetch-retries=0")
    bench.works(*install, f"--registry={URL}", "sample")
    assert (bench.folder / "node_modules/sample/index.js").read_text() == "exports.version = '1.0.0'\n"
    bench.is_refused("npm", *install, f"--registry={DENIED}", "other")


def test_cargo(bench, publish):
    publish(Cargo)
    manifest = '[package]\nname = "mine"\nversion = "1.0.0"\n[lib]\npath = "lib.rs"\n'
    (bench.folder / "Cargo.toml").write_text(manifest + '[dependencies]\nsample = {version = "1", registry = "lab"}\n')
    own = {"RUSTUP_HOME": os.environ.get("RUSTUP_HOME", str(Path.home() / ".rustup")), "CARGO_NET_RETRY": "0"}
    bench.works("cargo", "fetch", CARGO_REGISTRIES_LAB_INDEX=f"sparse+{URL}/index/", **own)
    assert [path.name for path in bench.folder.glob(".cargo/registry/cache/*/*")] == ["sample-1.0.0.crate"]
    bench.is_refused("cargo", "cargo", "fetch", CARGO_REGISTRIES_LAB_INDEX=f"sparse+{DENIED}/index/", **own)


@pytest.mark.long
def test_maven(site):
    if not (maven := ROOT / ".venv/maven/opt/maven/bin/mvn").exists():
        unavailable(f"there is no {maven}: see .ci/run")
    name = "<groupId>lab</groupId><artifactId>{}</artifactId><version>1</version>".format
    project = "<project><modelVersion>4.0.0</modelVersion><packaging>pom</packaging>{}</project>".format
    (site.site / "lab/sample/1").mkdir(parents=True)
    (site.site / "lab/sample/1/sample-1.pom").write_text(project(name("sample")))
    (site.folder / "pom.xml").write_text(project(f"<parent>{name('sample')}<relativePath/></parent>{name('mine')}"))

    def build(url, cache):
        mirror = f"<mirror><id>lab</id><mirrorOf>*</mirrorOf><url>{url}</url></mirror>"
        (site.folder / "settings.xml").write_text(f"<settings><mirrors>{mirror}</mirrors></settings>")
        return str(maven), "-V", "--batch-mode", "--settings=settings.xml", f"-Dmaven.repo.local={cache}", "validate"

    assert "Apache Maven 3.9." in site.works(*build(URL, "cache"))
    assert (site.folder / "cache/lab/sample/1/sample-1.pom").read_text() == project(name("sample"))
    site.is_refused("Maven 3.9", *build(DENIED, "empty"))


def test_apt_under_sudo_which_clears_the_variables(site):
    need_programs("sudo", "apt-get", "dpkg-deb")
    for name in ("package/DEBIAN", "conf.d", "lists/partial"):
        (site.folder / name).mkdir(parents=True)
    control = "Package: sample\nVersion: 1\nArchitecture: all\nMaintainer: nobody\nDescription: sample\n"
    (site.folder / "package/DEBIAN/control").write_text(control)
    subprocess.run(["dpkg-deb", "--build", site.folder / "package", site.site / "sample.deb"], check=True)
    data = (site.site / "sample.deb").read_bytes()
    about = f"Filename: sample.deb\nSize: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n"
    (site.site / "Packages").write_text(control + about)
    (site.folder / "conf.d/90egressgate").write_text(site.proxy.cli("env", "--format", "apt").stdout)
    own = {
        "Dir::Etc::SourceList": site.folder / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": site.folder / "lists",
        "Dir::State::Status": os.devnull,
        "Dir::Cache": site.folder,
        "APT::Sandbox::User": "root",  # The test's folder is closed to others.
        "Acquire::Retries": 0,
    }
    (site.folder / "conf.d/own").write_text("".join(f'{key} "{value}";\n' for key, value in own.items()))
    apt = ("sh", "-ec", 'mount --bind conf.d /etc/apt/apt.conf.d; sudo apt-get "$@"', "-")

    (site.folder / "sources.list").write_text(f"deb [trusted=yes] {URL} ./\n")
    site.works(*apt, "update")
    site.works(*apt, "download", "sample")
    assert (site.folder / "sample_1_all.deb").read_bytes() == data
    (site.folder / "sources.list").write_text(f"deb [trusted=yes] {DENIED} ./\n")
    site.is_refused("apt", *apt, "update", "--error-on=any")
