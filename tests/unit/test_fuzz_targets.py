"""Every target on its seeds and on all that fuzzing has found, without atheris."""

import pytest

from tests.fuzz.target import FINDINGS
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_the_parser_takes_every_seed(name):
    target = TARGETS[name]
    assert [seed for seed in target.seeds if not target.check(seed)] == []


@pytest.mark.parametrize("name", TARGETS)
def test_the_promises_hold_for_seeds_that_are_cut_short(name):
    target = TARGETS[name]
    for seed in target.seeds:
        for end in range(0, len(seed), len(seed) // 16 + 1):
            target.check(seed[:end])


@pytest.mark.parametrize("path", sorted(FINDINGS.glob("*/*")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_what_was_found_stays_fixed(path):
    TARGETS[path.parent.name].check(path.read_bytes())
