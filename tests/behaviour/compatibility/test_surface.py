"""Nothing that a release offered has gone."""

import pytest

from tests.behaviour.compatibility import surface
from tests.behaviour.compatibility.scenario import INPUTS, RELEASES, Scenario
from tests.lab.process import ROOT

LISTS = {
    "commands": surface.commands,
    "variables": lambda: surface.variables(ROOT),
    "addon-options": lambda: surface.addon_options(ROOT),
    "python": lambda: surface.python_api(INPUTS / "egress.yaml"),
    "reasons": lambda: surface.reasons(INPUTS / "egress.yaml"),
}


def broken(release, name, current):
    released = (release / f"surface/{name}.txt").read_text().splitlines()
    assert released
    return surface.broken(released, set(map(str.strip, current)))


def test_the_first_release_is_on_record():
    assert (RELEASES / "0.1.0/sqlite-as-left/store.sqlite-wal").stat().st_size


@pytest.mark.parametrize("name", LISTS)
def test_every_name_is_still_there(release, name):
    assert broken(release, name, LISTS[name]()) == []


def test_every_route_metric_and_field_is_still_there(release, prepare):
    scenario = Scenario(prepare(audit_keep=1000), ROOT)
    lists = scenario.run() | {"outputs": scenario.command_outputs()}
    assert {name: broken(release, name, lines) for name, lines in lists.items()} == {name: [] for name in lists}


def test_additions_pass_and_removals_and_new_requirements_do_not():
    released = ["run", "run --agent VALUE", "run requires ARGUMENT1"]
    assert surface.broken(released, ["run", "run --agent VALUE", "run --new", "new", "new requires --it"]) == []
    assert surface.broken(released, ["run", "run --agent", "run requires --new"]) == [
        "run --agent VALUE",
        "run requires --new",
    ]
