"""The examples and tables of docs/integrations.md, which these tests follow."""

import re

from tests.lab.process import ROOT


def section(title):
    page = (ROOT / "docs/integrations.md").read_text()
    return re.search(rf"^#+ {title}\n(.*?)(?=^##|\Z)", page, re.S | re.M)[1]


def example(title, language):
    return re.search(rf"```{language}\n(.*?)```", section(title), re.S)[1]


def table(title):
    """The rows that start with a name in code, by that name."""
    rows = re.findall(r"^\| `([^`]+)` \|(.*)\|$", section(title), re.M)
    return {name: [cell.strip() for cell in rest.split("|")] for name, rest in rows}
