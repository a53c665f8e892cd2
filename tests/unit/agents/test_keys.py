import pytest

from egressgate.agents.keys import SecretsFile, keys_of
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir

(KEY,) = keys_of(["anthropic"])
ENTRY = "anthropic: {env: ANTHROPIC_API_KEY, hosts: [api.anthropic.com]}"


@pytest.fixture
def state(tmp_path, monkeypatch):
    for name in ("EGRESSGATE_SECRETS", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return StateDir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_an_entry_is_added_and_every_other_byte_stays(state, encoding, newline):
    text = "# Mine\u00a0alone\nsecrets:  # all\n{}\n  # git\n    git:\n        env: GIT".replace("\n", newline)
    state.secrets.write_bytes(text.format("").encode(encoding))
    state.secrets.chmod(0o640)
    SecretsFile(state).add(KEY)
    assert state.secrets.read_bytes() == text.format(f"    {ENTRY}{newline}").encode(encoding)
    assert state.secrets.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("kind", ["one line", "link", "named"])
def test_a_file_that_cannot_be_added_to_is_left_with_the_line_to_add(state, kind, monkeypatch):
    text = "secrets: {git: {env: GIT}}\n" if kind == "one line" else "secrets:\n  git: {env: GIT}\n"
    (file := state.secrets if kind == "one line" else state.path / "shared.yaml").write_text(text)
    if kind == "link":
        state.secrets.symlink_to(file)
    if kind == "named":
        monkeypatch.setenv("EGRESSGATE_SECRETS", str(file))
    with pytest.raises(SetupError, match="is left as it is") as refusal:
        SecretsFile(state).add(KEY)
    assert ENTRY in str(refusal.value)
    assert file.read_text() == text


@pytest.mark.parametrize(
    ("entry", "variables", "expected"),
    [
        (None, {}, False),
        (None, {"ANTHROPIC_API_KEY": " "}, False),
        (None, {"ANTHROPIC_API_KEY": "a key"}, True),
        ("{env: WORK_KEY}", {"ANTHROPIC_API_KEY": "a key"}, False),
        ("{env: WORK_KEY}", {"WORK_KEY": "a key"}, True),
        ("{command: [pass, show, model]}", {}, True),
    ],
)
def test_the_users_own_entry_says_whether_there_is_a_key(state, monkeypatch, entry, variables, expected):
    if entry:
        state.secrets.write_text(f"secrets:\n  anthropic: {entry}\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert SecretsFile(state).can_supply(KEY) is expected
