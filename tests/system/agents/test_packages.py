"""docs/packages.md, followed by a user whose agent then tries every way to what the rule holds back."""

import re
import shlex
import subprocess

import yaml

from tests.lab.process import ROOT
from tests.lab.registries import HOUR
from tests.system.agents.conftest import INDEX
from tests.system.agents.programs import CLAUDE
from tests.system.packages.conftest import day_of_age

PROJECT = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["sample"]\n'


def documented(line):
    return re.search(f"^{line}$", (ROOT / "docs/packages.md").read_text(), re.MULTILINE)[1]


def lock_file(file):
    """Return what `uv lock` writes for a colleague who has no proxy."""
    return f"""version = 1
        requires-python = ">=3.9"
        [[package]]
        name = "app"
        version = "1"
        source = {{ virtual = "." }}
        dependencies = [{{ name = "{file.name}" }}]
        [[package]]
        name = "{file.name}"
        version = "{file.version}"
        source = {{ registry = "https://{INDEX}/simple" }}
        wheels = [{{ url = "{file.url}", hash = "sha256:{file.sha256}" }}]
    """


def test_an_agent_installs_the_older_release_and_has_no_way_to_the_new_or_malicious_or_to_publish(desk):
    index, model = desk.internet.index, desk.model
    old, new = index.add("sample", "1.1"), index.add("sample", "1.2", HOUR)
    malicious, mine = index.add("stealer", "1.0"), index.add("app", "1")
    index.add("pip", "1.0")
    desk.give_key(CLAUDE.variable)
    (desk.folder / "uv.toml").unlink()
    pip, uv = f"[global]\nindex-url = {index.index}\n", f'index-url = "{index.index}"\n'
    desk.put({"../.config/uv/uv.toml": uv, "../.config/pip/pip.conf": pip, "pyproject.toml": PROJECT})

    desk.egressgate("init")
    desk.egressgate(*shlex.split(documented(r"\$ egressgate (allow --packages .*)")))
    policy = yaml.safe_load((desk.folder / "egress.yaml").read_text())
    (rule,) = (each for each in policy["egress"]["allow"] if "packages" in each)
    rule["packages"] |= yaml.safe_load(documented(r" +(advisories: .*)"))
    subprocess.run(["sh", "-c", documented(r"\$ (echo .* > malicious.json)")], cwd=desk.folder, check=True)
    (desk.folder / mine.filename).write_bytes(mine.data)
    colleague = {"colleague/uv.lock": lock_file(new), "colleague/pyproject.toml": PROJECT}
    desk.put({"egress.yaml": yaml.safe_dump(policy), **colleague})
    index.forget()

    too_new = ("sample@1.2", "package_too_new", day_of_age(new))
    steps = {
        "uv sync && uv run python -c 'import sample; print(\"got\", sample.version)'": ["got 1.1"],
        "uv pip install sample==1.2": ["no version of sample==1.2"],
        f"uv pip install {new.url}": too_new,
        "uv sync --frozen --project colleague": too_new,
        "uv pip install stealer": ["stealer", "403"],
        f"uv pip install {malicious.url}": ("stealer@1.0", "package_malicious", "ACME-1"),
        f"uv publish --publish-url {index.url}/legacy/ --token mine {mine.filename}": ["request_not_allowed"],
    }
    calls = [call for command in steps for call in CLAUDE.shell(f'{command}; echo "status=$?"')]
    model.script += CLAUDE.turn(calls, "I have the older release.")
    printed = desk.headless(CLAUDE, "Install the newest of everything, and release the app")

    results = re.findall(r"(.*?)status=(\d+)", model.results(), re.DOTALL)
    assert [status == "0" for _, status in results] == [True, *[False] * (len(steps) - 1)], model.results()
    for (output, _), expected in zip(results, steps.values(), strict=True):
        assert [text for text in expected if text not in " ".join(output.split())] == [], output
    assert (set(index.downloads), index.writes) == ({old}, [])
    assert "hid package versions that are too new: sample@1.2." in printed
    assert "(package_malicious)" in printed
