"""A test runs against `egressgate serve` with SQLite, and also in each flavour that its `also` markers name."""

import pytest


def pytest_generate_tests(metafunc):
    if "flavour" in metafunc.fixturenames and (markers := list(metafunc.definition.iter_markers("also"))):
        excepted = {name for marker in metafunc.definition.iter_markers("not_in") for name in marker.args}
        others = [
            pytest.param(name, marks=[pytest.mark.long] if marker.kwargs.get("long") else [])
            for marker in markers
            for name in marker.args
            if name not in excepted
        ]
        metafunc.parametrize("flavour", ["serve", *others])
