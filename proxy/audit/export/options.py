"""Export's settings: a webhook's URL and topics, and the standard `OTEL_*` variables.

No message quotes a header or a URL, since either may be a secret.
"""

import re
from collections.abc import Mapping
from enum import StrEnum, auto
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.text import printable
from egressgate.proxy.policy.destination import parse_url

PUBLIC_FILES, SECRET_FILES = ("CERTIFICATE", "CLIENT_CERTIFICATE"), ("CLIENT_KEY",)

_DEFAULT_ENDPOINT = "http://localhost:4318"
_LONGEST_CALL = 300
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")


class Topic(StrEnum):
    APPROVAL = auto()
    HALT = auto()
    METADATA = auto()
    SECRET = auto()


def parse_topic(text: str) -> Topic:
    if text not in Topic:
        raise ValueError(f"{text!r} is none of {', '.join(Topic)}")
    return Topic(text)


def parse_own_url(text: str) -> str:
    if not re.fullmatch(r"https?://[A-Za-z0-9.:\[\]_-]+([/?][!-~]*)?", text):
        raise ValueError("write an http:// or https:// URL, with no user name")
    parse_url(text)
    return text


class Otlp(Struct, frozen=True):
    """Where to send logs, and how."""

    url: str
    headers: dict[str, str]
    resource: dict[str, str]
    as_json: bool
    gzip: bool
    timeout: float
    certificate: str | None
    client_certificate: str | None
    client_key: str | None


class OtelVariables:
    """As the specification says, an empty variable counts as unset, and one for logs wins over the general one."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._values = {
            name: text.strip() for name, text in environment.items() if name.startswith("OTEL_") and text.strip()
        }
        listed = self._values.get("OTEL_LOGS_EXPORTER", "").lower().split(",")
        self._exporters = set(filter(None, map(str.strip, listed)))

    def wanted(self, mode: str) -> Otlp | None:
        """Return where to export under this value of --otlp, or None for nowhere. This raises `SetupError`.

        An SDK sends to localhost unless it is told otherwise. An audit log goes nowhere that nobody asked for.
        """
        if mode == "on" and self._disabled_by:
            raise SetupError(f"--otlp is on, but {self._disabled_by} turns export off. Remove one of the two.")
        return self._otlp() if mode == "on" or (mode == "auto" and self.asked_by) else None

    @property
    def asked_by(self) -> str | None:
        """The variable that asks for export. It must be about logs, since the others may be meant for any program."""
        if self._disabled_by:
            return None
        if self._exporters:
            return "OTEL_LOGS_EXPORTER"
        about_logs = (name for name in sorted(self._values) if name.startswith("OTEL_EXPORTER_OTLP_LOGS_"))
        return next(about_logs, None) if self._option("ENDPOINT") else None

    @property
    def is_only_general(self) -> bool:
        """Whether the variables name a collector, but say nothing of logs."""
        return bool(self._option("ENDPOINT")) and not (self.asked_by or self._disabled_by)

    def files(self, *options: str) -> dict[str, Path]:
        """Return the files that these options name, by the name of their variable."""
        return {self._name(option): Path(path) for option in options if (path := self._option(option))}

    def resource(self) -> dict[str, str]:
        service = self._values.get("OTEL_SERVICE_NAME")
        return self._pairs("OTEL_RESOURCE_ATTRIBUTES") | ({"service.name": _valid(service)} if service else {})

    @property
    def _disabled_by(self) -> str | None:
        """The variable that forbids sending logs over OTLP, if there is one."""
        if self._values.get("OTEL_SDK_DISABLED", "").lower() == "true":
            return "OTEL_SDK_DISABLED"
        return "OTEL_LOGS_EXPORTER" if self._exporters and "otlp" not in self._exporters else None

    def _option(self, option: str) -> str | None:
        return self._values.get(self._name(option))

    def _otlp(self) -> Otlp:
        protocol = self._choice("PROTOCOL", "http/protobuf", "http/json")
        if self._option("CLIENT_KEY") and not self._option("CLIENT_CERTIFICATE"):
            raise SetupError(f"{self._name('CLIENT_KEY')} needs {self._name('CLIENT_CERTIFICATE')}.")
        return Otlp(
            url=self._url(),
            headers=self._headers(),
            resource=self.resource(),
            as_json=protocol == "http/json",
            gzip=self._choice("COMPRESSION", "none", "gzip") == "gzip",
            timeout=self._timeout(),
            certificate=self._option("CERTIFICATE"),
            client_certificate=self._option("CLIENT_CERTIFICATE"),
            client_key=self._option("CLIENT_KEY"),
        )

    def _name(self, option: str) -> str:
        for_logs = f"OTEL_EXPORTER_OTLP_LOGS_{option}"
        return for_logs if for_logs in self._values else f"OTEL_EXPORTER_OTLP_{option}"

    def _url(self) -> str:
        name = self._name("ENDPOINT")
        try:
            url = parse_own_url(self._values.get(name, _DEFAULT_ENDPOINT))
        except ValueError as error:
            raise SetupError(f"Bad value for {name}: {error}.") from None
        base, mark, query = url.partition("?")
        return url if "_LOGS_" in name else f"{base.removesuffix('/')}/v1/logs{mark}{query}"

    def _choice(self, option: str, default: str, other: str) -> str:
        value = (self._option(option) or default).lower()
        if value == "grpc" and option == "PROTOCOL":
            raise SetupError(
                f"{self._name(option)} is grpc, but egressgate sends OTLP only over HTTP. Set "
                "OTEL_EXPORTER_OTLP_LOGS_PROTOCOL to http/protobuf, and OTEL_EXPORTER_OTLP_LOGS_ENDPOINT to the "
                "collector's HTTP port, such as http://collector.example:4318/v1/logs."
            )
        if value not in (default, other):
            raise SetupError(f"{self._name(option)} is {printable(value, 40)!r}. Write {default} or {other}.")
        return value

    def _timeout(self) -> float:
        text = self._option("TIMEOUT") or "10000"
        if not re.fullmatch(r"[0-9]{1,10}", text):
            raise SetupError(f"{self._name('TIMEOUT')} must be a whole number of milliseconds, such as 10000.")
        return int(text) / 1000 or _LONGEST_CALL  # The specification gives 0 the meaning of no limit.

    def _headers(self) -> dict[str, str]:
        name = self._name("HEADERS")
        headers = {key.lower(): value for key, value in self._pairs(name).items()}
        if not all(_HEADER_NAME.fullmatch(key) and _HEADER_VALUE.fullmatch(value) for key, value in headers.items()):
            raise SetupError(f"{name} has a character that HTTP forbids in a header. Write name=value,name=value.")
        return headers

    def _pairs(self, name: str) -> dict[str, str]:
        pairs = [item.partition("=") for item in _valid(self._values.get(name, "")).split(",") if item.strip()]
        if not all(key.strip() and equals for key, equals, _ in pairs):
            raise SetupError(f"{name} must be name=value,name=value, with any comma in a value written as %2C.")
        return {unquote(key.strip()): unquote(value.strip()) for key, _, value in pairs}


def _valid(text: str) -> str:
    """A variable may hold bytes that are not UTF-8, which OTLP cannot carry."""
    return text.encode(errors="replace").decode()
