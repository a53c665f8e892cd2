"""Each package manager under a `packages` rule: resolving afresh, from a lock file, and publishing.

test_traps.py has what they do from a warm cache.
"""

from pathlib import Path

import pytest

from tests.lab.registries import DAY, HOUR
from tests.system.packages.conftest import ADVISORY, ASK_THE_INDEX, each_of

POETRYS_DEFAULT_SOURCE = """
import sys
from poetry.core.packages.dependency import Dependency
from poetry.repositories.pypi_repository import PyPiRepository

index = PyPiRepository(url=sys.argv[1] + "/")
for found in index.find_packages(Dependency("sample", "*")):
    print(*(file["file"] for file in index.package(found.name, found.version).files))
"""


@each_of()
def test_resolving_afresh_takes_the_newest_that_will_pass_and_the_lock_file_works_alone(site):
    client = site.client
    harmless, malicious = site.add(client.awkward_name, "1.0.0"), site.add(client.awkward_name, "1.1.0")
    wanted = site.add("sample", "1.0.1", 4 * DAY, {harmless.name: client.any_version()})
    site.hold_back_the_new(malicious)

    client.lock().worked()
    client.empty_cache()
    site.restart()
    client.sync().worked()
    site.has(wanted, harmless)
    assert set(site.registry.downloads) == {wanted, harmless}


@each_of(but=ASK_THE_INDEX)
def test_a_lock_file_cannot_bring_in_a_malicious_release(site):
    malicious = site.add("sample", "1.0.1")
    site.client.require(site.name, malicious.version)
    site.client.lock().worked()
    site.client.empty_cache()
    site.enforce([malicious])

    site.client.sync().failed(f"{site.name}@{malicious.version}", "package_malicious", ADVISORY)
    assert (site.registry.downloads, site.client.installed()) == ([], {})


@each_of()
def test_a_pin_cannot_bring_in_a_new_release(site):
    site.hold_back_the_new()
    site.client.require(site.name, site.new.version)

    site.client.install().failed("sample", "1.1.0")
    assert (site.registry.downloads, site.client.installed()) == ([], {})


@each_of("pip", "uv", "poetry", "npm")
def test_a_direct_url_is_refused_with_the_reason_and_the_day(site):
    """pnpm takes an address on its own registry for a pin."""
    site.hold_back_the_new()
    site.client.require(site.name, url=site.new.url)
    site.is_refused_the_new(site.client.install())


@each_of("cargo")
def test_cargo_shows_the_reason_when_its_own_copy_of_the_index_has_the_release(site):
    site.client.lock().worked()
    site.hold_back_the_new()
    site.is_refused_the_new(site.client("fetch --locked"))


@each_of()
def test_a_name_that_is_not_listed_never_reaches_the_registry(site):
    other = site.add("other", "1.0.0")
    site.enforce(names=[site.name])
    site.client.require(other.name)

    site.client.install().failed("other")
    assert (site.registry.asked_about("other"), site.client.installed()) == ([], {})
    assert (f"package:{other.name}", "package_not_allowed") in site.refusals()


@each_of("go")
def test_go_finds_a_package_in_a_folder_of_a_listed_module(site):
    """It does not know where the module's path ends, so it asks about each longer and shorter one too."""
    release = site.add("sample", "1.2.0", contents={"inner/inner.go": "package inner\n"})
    site.enforce(names=[site.name])
    site.client.require(f"{site.name}/inner")

    site.client.install().worked()
    site.has(release)


@each_of("poetry")
def test_poetry_reads_the_json_api_of_its_default_source(site):
    """No setting can move that source, so Poetry's own class for it is given our address."""
    site.add("sample", "1.0.0", HOUR, tag="1-py3-none-any")
    site.hold_back_the_new()
    python = Path(site.client.program()[0]).with_name("python")

    assert site.client.run(python, "-c", POETRYS_DEFAULT_SOURCE, site.registry.url).worked().words == site.old.filename
    assert site.registry.asked_about("/pypi/sample/1.0.0/json")


@each_of("uv")
def test_a_new_wheel_of_an_old_version_is_judged_by_its_own_date(site):
    added = site.add("sample", "1.0.0", HOUR, tag="1-py3-none-any")  # Its build number makes it the better one.
    site.hold_back_the_new()

    site.client.install().worked()
    assert set(site.registry.downloads) == {site.old}
    site.client.require(site.name, url=added.url)
    site.client.install().failed("package_too_new")
    assert added not in site.registry.downloads


@each_of("pip", "uv")
def test_a_wheel_can_be_read_in_parts_where_the_index_offers_no_metadata(site):
    site.old.extra["core-metadata"] = False
    site.hold_back_the_new()
    site.client.environment["PIP_USE_FEATURE"] = "fast-deps"

    site.client.install().worked()
    site.has(site.old)
    assert 206 in [seen.status for seen in site.registry.requests]


@each_of()
def test_a_private_mirror_with_a_prefix_a_login_and_files_on_another_host(mirror):
    mirror.hold_back_the_new(credential_to_files=True)

    mirror.client.install().worked()
    mirror.has(mirror.old)
    assert set(mirror.registry.downloads) == {mirror.old}
    assert {seen.headers["Authorization"] for seen in mirror.registry.requests} == {mirror.registry.login}


@each_of(but=("pip", "go"))
def test_publishing_works_under_plain_inspection_and_is_refused_under_the_rule(site):
    site.client.publish().worked()
    assert len(site.registry.writes) == 1

    site.registry.packages.pop("mine", None)
    site.registry.changed()
    site.client.empty_cache()
    site.enforce()
    site.client.publish().failed("403")
    assert site.registry.writes == []


@each_of("npm")
def test_logging_in_and_changing_a_package_are_refused(site):
    site.enforce()
    site.client.give_token()

    assert "no publishing or login" in site.client("login").output  # Then it asks for a name, and gets none.
    site.client("dist-tag add sample@1.0.0 latest").failed("403")
    site.client("deprecate sample@1.0.0 unwanted").failed("403")
    site.client("unpublish --force sample").failed("403")
    assert site.registry.writes == []


@each_of("npm", "pnpm")
@pytest.mark.parametrize("is_on", [False, True], ids=["off", "on"])
def test_audit_is_a_switch_and_an_install_works_either_way(site, is_on):
    site.enforce(**{"audit": True} if is_on else {})

    site.client.install().worked()
    audit = site.client("audit")
    audit.worked() if is_on else audit.failed("403", "audit")
    assert bool(site.registry.writes) == is_on
