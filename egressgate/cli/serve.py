"""`serve` and `addon-path`, the two ways to run the proxy, and `new-ca` and `alerts`, which print files for it."""

import os
from importlib.resources import files
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated

from egressgate.cli.options import setting
from egressgate.cli.output import log_to_stderr
from egressgate.netpolicy.package_data import data_path
from egressgate.proxy.server.settings import SPECS, Settings, Spec


def serve(**given: str | bool | list[str] | None) -> None:
    """Run the proxy. Each flag is also a variable: --state-dir is EGRESSGATE_STATE_DIR."""
    settings = Settings.read({name: _as_text(value) for name, value in given.items()})
    _fill_standard_streams()
    log_to_stderr()

    # These are imported late, so that the other commands start without the proxy.
    import uvloop

    from egressgate.proxy.server import server

    uvloop.run(server.serve(settings))


def addon_path() -> None:
    """Print the addon's path, for `mitmdump -s`."""
    print(Path(str(files("egressgate.proxy"))).resolve() / "script" / "egressgate_addon.py")


def new_ca() -> None:
    """Print a new CA with its private key, for the --ca-key-file of replicas."""
    from egressgate.proxy.addon.ca import make_authority

    print(make_authority().decode(), end="")


def _fill_standard_streams() -> None:
    """Open any that is closed. Another file would get its number, and libuv aborts when it closes such a file."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def _as_text(value: str | bool | list[str] | None) -> str | None:
    if isinstance(value, list):
        return ",".join(value)
    return None if value is None else str(value)


def _parameter(name: str, spec: Spec) -> Parameter:
    kind = list[str] if spec.many else str if spec.metavar else bool
    annotation = Annotated[kind | None, setting(name, spec.group)]  # type: ignore[valid-type]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


serve.__signature__ = Signature([_parameter(*item) for item in SPECS.items()])  # type: ignore[attr-defined]


def alerts() -> None:
    """Print the alerts, as a rule file for Prometheus."""
    print(data_path("compose/monitoring/alerts.yaml").read_text(), end="")
