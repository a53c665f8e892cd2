"""As much of GitHub's runner as the action needs: it fills in a step's variables, and runs its script."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass

import yaml

from tests.lab.process import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = {step["id"]: step for step in ACTION["runs"]["steps"]}


@dataclass
class Finished:
    status: int
    log: str
    summary: str
    outputs: dict

    @property
    def commands(self):
        """The workflow commands that the runner would obey, in either of its two forms."""
        obeyed, resume = [], None
        for line in self.log.splitlines():
            if resume:
                resume = None if line == resume else resume
            elif line.startswith("::stop-commands::"):
                resume = f"::{line.removeprefix('::stop-commands::')}::"
            elif line.lstrip().startswith("::") or "##[" in line:
                obeyed.append(line)
        assert resume is None, "Later steps' commands would be ignored."
        return obeyed


class Runner:
    def __init__(self, workspace, temp, environment, prefix=()):
        self.workspace, self.temp, self._prefix = workspace, temp, prefix
        self.files = {f"GITHUB_{name}": temp / name.lower() for name in ("ENV", "OUTPUT", "STEP_SUMMARY")}
        self.environment = environment | self.files | {"RUNNER_TEMP": temp, "GITHUB_ACTION_PATH": ROOT, "CI": "true"}
        self.environment |= {"GITHUB_WORKSPACE": workspace, "GITHUB_EVENT_PATH": temp / "event.json"}
        self.triggered_by({"ref": "refs/heads/main"})

    def triggered_by(self, event):
        (self.temp / "event.json").write_text(json.dumps(event))

    def skip_installing(self):
        (self.temp / "egressgate").symlink_to(sys.prefix)

    def step(self, name, **given):
        inputs = {name: entry.get("default", "") for name, entry in ACTION["inputs"].items()}
        assert given.keys() <= inputs.keys()
        values = {f"inputs.{name}": value for name, value in (inputs | given).items()}
        values["steps.python.outputs.python-path"] = sys.executable

        def filled(text):
            return re.sub(r"\$\{\{ (\S+) \}\}", lambda match: values[match[1]], text)

        step = STEPS[name]
        for file in self.files.values():
            file.write_text("")
            file.chmod(0o666)
        result = subprocess.run(
            [*self._prefix, "bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", filled(step["run"])],
            cwd=self.workspace / filled(step.get("working-directory", ".")),
            env=self.environment | {name: filled(value) for name, value in step.get("env", {}).items()},
            capture_output=True,
            text=True,
            timeout=170,
        )
        # The runner reads this stream apart from the other, so nothing there is covered by a stop on commands.
        assert result.stderr == ""
        outputs = dict(line.split("=", 1) for line in self.files["GITHUB_OUTPUT"].read_text().splitlines())
        return Finished(result.returncode, result.stdout, self.files["GITHUB_STEP_SUMMARY"].read_text(), outputs)
