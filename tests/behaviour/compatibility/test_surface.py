"""Nothing that the docs offer has gone, unless the changelog says so."""

from tests.behaviour.compatibility import surface
from tests.behaviour.compatibility.scenario import INPUTS, RELEASES, Scenario
from tests.lab.process import ROOT


def assert_unbroken(lists):
    assert all(map(surface.recorded, lists))
    found = {name: surface.broken(surface.recorded(name), set(map(str.strip, lines))) for name, lines in lists.items()}
    assert found == {name: [] for name in lists}, "See Compatibility in CONTRIBUTING.md."


def test_the_first_release_is_on_record():
    assert (RELEASES / "0.1.0/sqlite-as-left/store.sqlite-wal").stat().st_size


def test_every_name_is_still_there():
    assert_unbroken(surface.without_a_proxy(ROOT, INPUTS / "egress.yaml"))


def test_every_route_metric_and_field_is_still_there(prepare):
    scenario = Scenario(prepare(audit_keep=1000), ROOT)
    assert_unbroken(scenario.run() | {"outputs": scenario.command_outputs()})


def test_additions_pass_and_removals_and_new_requirements_do_not():
    released = ["run", "run --agent VALUE", "run requires ARGUMENT1"]
    assert surface.broken(released, ["run", "run --agent VALUE", "run --new", "new", "new requires --it"]) == []
    assert surface.broken(released, ["run", "run --agent", "run requires --new"]) == [
        "run --agent VALUE",
        "run requires --new",
    ]


def test_only_what_the_docs_show_as_code_is_recorded():
    shown = surface.shown_as_code("Give `--agent` to the inner part.\n```sh\nrun\n```\n")
    lines = ["run", "run --agent VALUE", "run --inner VALUE", "run requires --inner", "inner", "run.inner: str"]
    assert surface.documented(["EGRESSGATE_AGENT", "EGRESSGATE_INNER"], shown) == ["EGRESSGATE_AGENT"]
    assert surface.documented(lines, shown) == ["run", "run --agent VALUE", "run requires --inner"]


def test_a_break_is_recorded_only_if_the_newest_release_in_the_changelog_names_it():
    changelog = "# Changelog\n\n## 0.4.0\n\n`--old` has gone from `run`.\n\n## 0.3.0\n\n`--agent` is new.\n"
    breaks = ["run --agent VALUE", "run --old", "run --old from OLD", "run --old-too"]
    assert surface.unannounced(breaks, changelog) == ["run --agent VALUE", "run --old-too"]
