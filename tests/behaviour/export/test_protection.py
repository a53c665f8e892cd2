"""No sandbox can read the keys of the webhook and of export, or change their other files."""

from egressgate.proxy.audit.export.webhook import new_key
from tests.behaviour.controls.test_governing import flags, verdict
from tests.lab.sharing import put


def test_the_keys_are_secrets_and_the_other_files_are_held_back(prepare, tmp_path, monkeypatch):
    options = ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")
    at = {name: tmp_path / name / "file" for name in ("key", "ocsf", "elsewhere", *options)}
    for name, path in at.items():
        put(path, new_key().decode() if name == "key" else "")
    monkeypatch.chdir(tmp_path / "elsewhere")
    proxy = prepare(webhook_key_file=at["key"], ocsf_file=at["ocsf"])
    proxy.environment = {f"OTEL_EXPORTER_OTLP_{option}": at[option] for option in options}
    given = flags(proxy.start())
    for name in ("key", "CLIENT_KEY"):
        assert verdict(tmp_path / name, of=["file"], mode="ro", **given) == "hidden"
    for name in ("ocsf", "CERTIFICATE", "CLIENT_CERTIFICATE"):
        assert verdict(tmp_path / name, of=["file", "other"], **given) == "held free", name
