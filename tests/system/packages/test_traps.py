"""Nine ways in which filters of this kind have failed, each with the real clients that showed it."""

import pytest

from tests.lab.needs import need_programs
from tests.lab.process import egressgate
from tests.lab.registries import DAY, HOUR
from tests.system.packages.conftest import ASK_THE_INDEX, each_of


@each_of()
def test_trap_1_a_304_does_not_keep_the_unfiltered_list(site):
    site.registry.max_age = 0
    site.client.lock().worked()
    site.client.clean()
    site.hold_back_the_new()

    site.client.install().worked()
    site.has(site.old)


@each_of()
def test_trap_1_a_cached_filtered_list_does_not_hide_a_release_that_now_passes(site):
    """The registry lets its documents be kept for five minutes, and has not changed them."""
    site.hold_back_the_new()
    site.client.install().worked()
    site.has(site.old)

    site.enforce(**{} if site.is_go else {"min_age": "30m"})
    site.client.clean()
    site.client.install().worked()
    site.has(site.new)


@each_of("npm", "pnpm")
def test_trap_2_one_etag_for_both_npm_forms_does_not_turn_the_check_off(site):
    site.registry.one_etag, site.registry.max_age = True, 0
    site.client.lock().worked()
    site.client.clean()
    site.hold_back_the_new()

    site.client.install().worked()
    site.has(site.old)
    assert 304 not in [seen.status for seen in site.registry.requests]


@each_of("npm", "pnpm")
def test_trap_3_latest_is_chosen_by_version_and_not_by_date(site):
    wanted = site.add("sample", "1.0.5", 20 * DAY, tag=None)
    site.add("sample", "0.9.9", 5 * DAY, tag="legacy")
    site.add("sample", "1.0.6-win32", 4 * DAY, tag="win32", extra={"os": ["win32"]})
    site.add("sample", "2.0.0", 4 * DAY, tag="next")
    site.registry.unpublished["sample"]["1.0.9"] = wanted.published
    site.hold_back_the_new()

    site.client.require("sample", "latest")
    site.client.install().worked()
    site.has(wanted)
    for tag, version in (("legacy", "0.9.9"), ("next", "2.0.0")):
        assert site.client(f"view sample@{tag} version").worked().words == version


@each_of()
def test_trap_4_a_lock_file_that_skips_the_metadata_is_judged_too(site, manager):
    site.client.lock().worked()
    site.client.empty_cache()
    site.hold_back_the_new()

    outcome = site.client.sync()
    if manager in ASK_THE_INDEX:
        outcome.failed("sample", "1.1.0")
        assert (site.registry.downloads, site.client.installed()) == ([], {})
    else:
        site.is_refused_the_new(outcome)


@each_of("npm")
def test_trap_5_a_document_above_the_body_limit_is_read_once_for_all_its_tarballs(site):
    files = [site.add("sample", f"0.{number}.0", tag=None, extra={"readme": "x" * 2**21}) for number in range(20)]
    site.client.require_each({f"alias-{number}": file.url for number, file in enumerate(files)})
    site.hold_back_the_new()

    site.client.install().worked()
    assert set(site.registry.downloads) == set(files)
    assert [seen.path for seen in site.registry.requests].count("/sample") == 1
    assert len(site.registry.read(site.registry.name, "/sample", "*/*").body) > 32 * 2**20


@pytest.mark.parametrize(
    ("manager", "options"),
    [("pip", {"speaks_json": False}), *((name, {"dates": False}) for name in ("uv", "npm", "cargo"))],
    ids=["pip", "uv", "npm", "cargo"],
)
def test_trap_6_a_mirror_that_lost_its_dates_gives_nothing_until_min_age_goes(site_for, manager, options):
    site = site_for(manager, **options)
    site.hold_back_the_new()
    site.client.install().failed("sample")
    assert (site.registry.downloads, site.client.installed()) == ([], {})
    assert "remove `min_age`" in site.proxy.records(reason="package_too_new")[0]["detail"]

    site.enforce()
    site.client.install().worked()
    site.has(site.new)


@each_of("uv", "npm", "cargo")
def test_trap_7_ones_own_packages_are_exempt_from_the_age_but_not_from_advisories(site):
    own = site.add("acme-tools", "1.0.0", HOUR, {"sample": site.client.any_version()})
    hijacked = site.add("acme-tools", "1.0.1", HOUR)
    site.enforce([hijacked], min_age="3d", min_age_except=["acme-*"])
    site.client.require(own.name)

    site.client.install().worked()
    site.has(own, site.old)


@each_of("npm")
def test_trap_8_a_hidden_version_looks_missing_so_the_summary_of_a_run_names_it(site):
    need_programs("bwrap")
    site.hold_back_the_new()
    site.client.require(site.name, site.new.version)
    proxy = f"--policy={site.proxy.policy}", f"--state-dir={site.proxy.state}"
    install = "npm", "install", "--no-update-notifier", f"--registry={site.registry.index}"

    run = egressgate("run", "--backend=process", "--workspace=.:rw", *proxy, "--", *install, cwd=site.client.folder)
    assert run.returncode != 0
    assert "No matching version found for sample@1.1.0" in run.stderr
    assert "egressgate: hid package versions that are too new: sample@1.1.0." in run.stderr


@each_of()
def test_trap_9_the_clients_cache_is_invisible(site):
    """This is a limit, which the threat model states."""
    site.client.lock().worked()
    site.client.sync().worked()
    site.client.clean(keep_lock=True)
    site.hold_back_the_new()

    site.client.sync().worked()
    site.has(site.new)
    assert site.registry.downloads == []
