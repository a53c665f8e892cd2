import re

import pytest

from egressgate.agents.keys import keys_of
from egressgate.agents.profile import Launch, load_profile, shipped_names, shipped_profile
from egressgate.proxy.common.errors import EgressError
from egressgate.review.presets.models import PRESETS
from tests.lab.process import ROOT

WHOLE = """\
program: tool
presets: [anthropic]
arguments: [--effort, 010, "no", ""]
variables: {Mixed_Case: off, EMPTY: ""}
files:
  .config/Tool.json: |
    {"a": 1,
     "b": 2}
with_key:
  arguments: [--key]
  variables: {EMPTY: full}
with_subscription:
"""


@pytest.fixture
def load(tmp_path):
    def load(text, name="tool.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_profile(tmp_path / name)

    return load


@pytest.mark.parametrize(
    "saved", [WHOLE, WHOLE.replace("\n", "\r\n").encode("utf-8-sig"), WHOLE.encode("utf-16")], ids=range(3)
)
def test_text_is_taken_as_it_is_written(load, saved):
    profile, files = load(saved), {".config/Tool.json": '{"a": 1,\n "b": 2}'}
    assert (profile.name, profile.program, profile.presets) == ("tool", "tool", ("anthropic",))
    words = ("--effort", "010", "no", "")
    assert profile.with_subscription == Launch(words, {"Mixed_Case": "off", "EMPTY": ""}, files)
    assert profile.with_key == Launch((*words, "--key"), {"Mixed_Case": "off", "EMPTY": "full"}, files)


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("argument: [-x]", "Did you mean `arguments`?"),
        ("arguments: --model small", "a list of words"),
        ('arguments: ["a\\0b"]', "has a NUL"),
        ("variables: [A=b]", "`name: text` lines"),
        ("variables: {A-B: c}", "a variable's name"),
        ("variables: {A: }", "has no value"),
        ("with_key: {presets: [openai]}", "unknown key"),
        ("mount: [~/.ssh:/keys]", "unknown key"),
        ("presets: [github-read]", "Write `"),
        *((f"files: {{'{path}': x}}", "within the home") for path in ("../x", "/etc/x", "a/../../x", "~/x", "a/..")),
        *(
            (f"instructions: {path}", "as in .codex/AGENTS.md")
            for path in (".ssh/id_rsa", ".claude/.credentials.json", "../other/AGENTS.md", "work/app/CLAUDE.md")
        ),
    ],
)
def test_a_mistake_or_a_reach_into_the_host_is_named_with_its_line(load, line, fix):
    with pytest.raises(EgressError, match=rf"tool\.yaml:2: .*{re.escape(fix)}"):
        load(f"program: tool\n{line}\n")


@pytest.mark.parametrize(
    ("text", "name", "fix"),
    [
        ("", "tool.yaml", "is empty"),
        ("note: x", "tool.yaml", "needs `program`"),
        ("program: /home/me/.ssh/id_rsa", "tool.yaml", "with no folder"),
        ("program: tool", "my tool.yaml", "Rename it"),
        ("#" * 2**17, "tool.yaml", "larger than 64"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_profile_is_refused(load, text, name, fix):
    with pytest.raises(EgressError, match=fix):
        load(text, name)


def test_the_documented_profile_loads(load):
    text = re.search(r"```yaml\n(# mini.yaml\n.*?)```", (ROOT / "docs/agents.md").read_text(), re.DOTALL)[1]
    assert load(text).with_key.variables == {"MSWEA_CONFIGURED": "true"}


def test_each_shipped_profile_has_a_key():
    assert shipped_names() == ["aider", "claude", "codex"]
    assert all(keys_of(shipped_profile(name).presets) for name in shipped_names())


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_known_by_a_rule_of_its_name_and_pins_its_key(name):
    assert any(f"id: {name}\n" in rule for rule in PRESETS[name].rules)
    assert all(re.search(r"hosts: \[api\.\w+\.com\]", key.entry) for key in keys_of([name]))
