"""A stdio MCP server in a sandbox, started from the manual's configuration by the SDK's client."""

import json
import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, stdio_client
from packaging.requirements import Requirement

from tests.lab.process import BIN
from tests.system.integrations import manual
from tests.system.integrations.conftest import ALLOWED, REFUSED

pytestmark = pytest.mark.anyio


def copy_installed(name, folder):
    """Do as `pip install --target` does, from this environment."""
    wanted, seen = [Requirement(name)], set()
    while wanted:
        package = distribution((requirement := wanted.pop()).name)
        for needed in map(Requirement, package.requires or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": each}) for each in ("", *requirement.extras)):
                wanted += [needed] * (needed not in seen)
                seen.add(needed)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (shutil.copytree if (source := package.locate_file(top)).is_dir() else shutil.copy)(
                    source, folder / top
                )


async def test_the_server_fetches_what_is_allowed_and_reports_what_is_not(site, project):
    (project / "fetch/packages").mkdir(parents=True)
    copy_installed("mcp", project / "fetch/packages")
    shutil.copy(Path(__file__).with_name("fetch_server.py"), project / "fetch/server.py")
    text = manual.example("An MCP server", "json").replace("/path/to/bin", str(BIN))
    entry = json.loads(text.replace("/path/to/mcp", str(project)))["mcpServers"]["fetch"]
    # Those packages were built for the tests' Python, which need not be the system's.
    entry["args"][1:1] = ["--mount", f"{sys.base_prefix}:/tools/python", "--env", "PATH=/tools/python/bin"]
    entry["args"][1:1] = ["--env", "LD_LIBRARY_PATH=/tools/python/lib"]

    with (project / "stderr").open("w") as stderr:
        async with Client(stdio_client(StdioServerParameters(**entry, cwd="/"), stderr)) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == ["fetch"]
            allowed, refused = [
                (await client.call_tool("fetch", {"url": f"http://{target}/"})).content[0].text
                for target in (ALLOWED, REFUSED)
            ]

    assert allowed == "hello"
    assert (refused.startswith("403 "), REFUSED in refused, "default_deny" in refused) == (True, True, True), refused
    assert site.refused.connections == 0
    assert f"egressgate: refused {REFUSED} (default_deny)" in (project / "stderr").read_text()
    records = map(json.loads, (project / ".egressgate/audit.jsonl").read_text().splitlines())
    decisions = [(record["agent"], record["verdict"]) for record in records if record["event"] == "decision"]
    assert decisions == [("mcp-fetch", "allow"), ("mcp-fetch", "deny")]
