"""action.yml, with its scripts run as GitHub's runner would run them."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from egressgate import Refusal
from egressgate.integrations.github_action import summary
from tests.lab.engine import USER
from tests.lab.needs import unavailable
from tests.lab.process import ROOT, clean_environment
from tests.lab.unprivileged import as_user
from tests.system.integrations import manual
from tests.system.integrations.conftest import ALLOWED, POLICY, REFUSED
from tests.system.integrations.runner import ACTION, STEPS, Runner

WORKFLOW = manual.example("GitHub Actions", "yaml")


class Rendered(HTMLParser):
    """The tags and the cells of a job summary, as a Markdown renderer shows it."""

    def __init__(self, markdown):
        super().__init__()
        self.tags, self.cells = set(), []
        self.feed(MarkdownIt("gfm-like").render(markdown))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        if self.lasttag == "code" and data.strip():
            self.cells.append(data)


@pytest.fixture
def runner(site, project):
    """A runner's ordinary user, in a checkout that holds its policy. No proxy runs for it."""
    for folder in ("checkout", "temp", "home"):
        (project / folder).mkdir()
        os.chown(project / folder, USER, USER)
    (project / "checkout/egress.yaml").write_text(POLICY)
    runner = Runner(project / "checkout", project / "temp", clean_environment(HOME=project / "home"), as_user())
    runner.skip_installing()
    return runner


def test_the_manuals_step_is_contained_and_its_refusals_are_in_the_summary(runner, site):
    (step,) = (step for step in yaml.safe_load(WORKFLOW)["jobs"]["test"]["steps"] if step.get("id") == "tests")
    (runner.workspace / "Makefile").write_text(
        f"test:\n\tcurl -s http://{ALLOWED}/ > page; echo $$CI $$LOG_LEVEL $$JOB_SECRET > seen\n"
        f"\tcurl -sf http://{REFUSED}/ || true\n"
    )
    (runner.workspace / "secrets.py").write_text("raise SystemExit('The workspace was on the import path.')")
    runner.environment["JOB_SECRET"] = "kept"
    step = runner.step("contained", **{name: str(value) for name, value in step["with"].items()})

    assert step.status == 1, step.log
    assert [(runner.workspace / name).read_text() for name in ("page", "seen")] == ["hello", "true debug\n"]
    assert Rendered(step.summary).cells[-4:] == [REFUSED, "default_deny", "1", f"egressgate allow {REFUSED}"]
    assert step.commands == ["::warning title=egressgate::The policy refused 1 of this step's destinations."]
    assert (step.outputs.keys(), step.outputs["refused"]) == (ACTION["outputs"].keys(), "1")
    assert [each["port"] for each in json.loads(Path(step.outputs["refusals-file"]).read_text())] == [8002]
    assert site.refused.connections == 0


def test_a_script_cannot_instruct_the_runner_and_ends_the_step_with_its_status(runner):
    script = f"""
        echo '::add-mask::a'; echo '##[error]b' >&2; echo '::::'; echo "it's $(echo quoted) $GIVEN"
        for file in {" ".join(map(str, runner.files.values()))}; do echo refused=9 >> $file || true; done 2>/dev/null
        printf 'no line end'
        (exit 3) | cat
        echo not reached
    """
    step = runner.step("contained", run=script, flags="--env 'GIVEN=$(two words)'", workspace="")
    assert step.status == 3, step.log
    assert "::add-mask::a\n" in step.log
    assert "##[error]b\n" in step.log
    assert "it's quoted $(two words)\n" in step.log
    assert "not reached" not in step.log
    assert (step.commands, step.outputs["refused"], runner.files["GITHUB_ENV"].read_text()) == ([], "0", "")
    assert step.summary == "### egressgate\n\nNothing was refused.\n"


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"run": " "}, "`run` is empty"),
        ({"fail-on-refusal": "yes"}, "true or false"),
        ({"env": "UNSET"}, "UNSET, which is not set"),
        ({"flags": "--hide 'a"}, "No closing quotation"),
        ({"policy": "missing.yaml"}, "missing.yaml"),
    ],
)
def test_a_bad_input_fails_the_step_and_runs_nothing(runner, inputs, message):
    step = runner.step("contained", **{"run": "touch ran"} | inputs)
    assert (step.status, message in step.log, step.commands) == (125, True, []), step.log
    assert "not known" in step.summary
    assert not (runner.workspace / "ran").exists()


def test_text_that_a_sandbox_chose_stays_text_in_the_summary():
    texts = ["</code></table><img src=x>", "a\n\n# b", "[a](http://a.test) www.a.test @a", "`|&lt;*a*", "\u202e\x1b[2J"]
    page = Rendered(summary([Refusal("a.test", 443, "malformed", 1, None, text) for text in texts]))
    assert page.tags == {"h3", "table", "tr", "th", "td", "code"}
    details = page.cells[-17::4]
    assert [details[number] for number in (0, 2, 3)] == [texts[number] for number in (0, 2, 3)]
    assert all(map(str.isprintable, details))


def test_a_flood_of_refusals_still_fits_in_a_summary():
    text = summary([Refusal('"' * 9000, port, "malformed", 1, None, '"' * 9000) for port in range(1, 2001)])
    assert len(text.encode()) < 2**20
    assert "has 1900 more" in text


@pytest.mark.parametrize(
    ("restricted", "bwrap_status", "expected"),
    [
        ("", 0, []),
        ("0", 0, []),
        ("1", 0, []),
        ("1", 1, ["apparmor-profiles", "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict"]),
        ("1", None, ["bubblewrap", "apparmor-profiles", "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict"]),
    ],
)
def test_the_runner_is_changed_only_where_bubblewrap_needs_it(tmp_path, restricted, bwrap_status, expected):
    stand_ins = {"sudo": 'echo "$@"', "sysctl": f"echo {restricted}"}
    for name, script in (stand_ins | ({} if bwrap_status is None else {"bwrap": f"exit {bwrap_status}"})).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "bash").symlink_to(shutil.which("bash"))
    step = Runner(tmp_path, tmp_path, {"PATH": str(tmp_path)}).step("bubblewrap")
    assert step.status == 0
    assert [line.split()[-1] for line in step.log.splitlines() if "update" not in line] == expected


@pytest.mark.skipif(not os.environ.get("INSTALL"), reason="It needs a package index. Set INSTALL=1.")
def test_it_installs_itself_once_for_a_job(tmp_path):
    runner = Runner(tmp_path, tmp_path, dict(os.environ))
    assert runner.step("install").status == 0
    (marker := tmp_path / "egressgate/marker").touch()
    assert (runner.step("install").status, marker.exists()) == (0, True)
    step = runner.step("contained", run="echo installed", flags="--network none", workspace="")
    assert (step.status, "installed\n" in step.log) == (0, True), step.log


def test_no_value_is_spliced_into_a_script_and_the_manual_has_every_input():
    assert not [name for name, step in STEPS.items() if "${{" in step.get("run", "")]
    defaults = {name: entry.get("default", "") for name, entry in ACTION["inputs"].items()}
    assert {name: cells[0].strip("`") for name, cells in manual.table("GitHub Actions").items()} == defaults


def test_actionlint_accepts_the_action_and_the_manuals_workflow(tmp_path):
    tools = ROOT / ".venv/actionlint/bin"
    if not (tools / "shellcheck").exists():
        unavailable(f"there is no {tools}: see .ci/run")
    (workflows := tmp_path / ".github/workflows").mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    shutil.copy(ROOT / "action.yml", tmp_path)
    (workflows / "example.yml").write_text(WORKFLOW.replace("security/egressgate@main", "./"))
    # actionlint reads only an action's inputs and outputs, so it is given the steps as a workflow too.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: entry["value"] for name, entry in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-24.04", "outputs": outputs, "steps": ACTION["runs"]["steps"]}
    steps = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"steps": job}}
    (workflows / "steps.yml").write_text(yaml.safe_dump(steps))

    command = [tools / "actionlint", "-shellcheck", tools / "shellcheck", "-verbose"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
    assert "Found 0 errors in 2 files" in result.stderr
