"""Where the proxy listens, logs and stores, and its limits.

Each setting is declared once. From here it becomes a flag of `serve`, an `EGRESSGATE_*` variable and an
`egress_*` option of the standalone addon.
"""

import base64
import os
import re
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from ipaddress import IPv4Network
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from egressgate.proxy.audit.export.options import (
    PUBLIC_FILES,
    SECRET_FILES,
    OtelVariables,
    Topic,
    parse_own_url,
    parse_topic,
)
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.limits import ConnectionLimits
from egressgate.proxy.common.trust import find_project
from egressgate.proxy.common.units import format_size, parse_count, parse_duration, parse_size, parse_switch
from egressgate.proxy.net.endpoints import Endpoint, UpstreamUrl, parse_endpoint
from egressgate.proxy.policy.addresses import Network
from egressgate.proxy.policy.destination import (
    Address,
    Host,
    Malformed,
    parse_address,
    parse_host,
    parse_url,
    split_authority,
)
from egressgate.proxy.policy.load.files import MAX_SIZE, MAX_VALUES, ON_DISK, Files
from egressgate.proxy.policy.patterns import Pattern, parse_network, parse_pattern
from egressgate.proxy.policy.vetting import FAKE_IP_RANGE

if TYPE_CHECKING:
    from egressgate.proxy.policy.load.loader import PolicyLoader
    from egressgate.proxy.policy.policy import Policy


def _parse_resolver(text: str) -> Endpoint:
    host, port = split_authority(text)
    return Endpoint(str(parse_address(host)), port or 53)


def _parse_admin_host(text: str) -> Host:
    try:
        return parse_host(text)
    except Malformed:
        raise ValueError(f"{text!r} is not one name with no port or wildcard, such as egress.corp.example") from None


def _parse_fake_ip_range(text: str) -> Network:
    if not (isinstance(network := parse_network(text), IPv4Network) and network.subnet_of(FAKE_IP_RANGE)):
        raise ValueError(f"write {FAKE_IP_RANGE} or a part of it. Any other range needs `resolves_to` in a rule")
    return network


def _parse_log(text: str) -> Path:
    if text == "-":
        raise ValueError("the chain needs a file. For a copy on standard output, add --audit-stdout")
    return Path(text)


def _parse_otlp(text: str) -> str:
    if text.lower() not in ("auto", "on", "off"):
        raise ValueError("write auto, on or off")
    return text.lower()


def _parse_ocsf_file(text: str) -> Path:
    if text == "-":
        raise ValueError("give a file. For standard output, run `egressgate audit export --follow`")
    return Path(text)


def _parse_direct(text: str) -> Address | Literal["off"]:
    if text.lower() == "off":
        return "off"
    if (address := parse_address(text)).is_unspecified:
        raise ValueError("give the one address at which sandboxes reach the proxy, since DNS answers hold it")
    return address


def _parse_upstream(text: str) -> UpstreamUrl:
    """No message quotes it, since it may hold a password."""
    match = re.fullmatch(r"(https?://)(?:([^/]*)@)?([^/@?#]+)/?", text, re.IGNORECASE)
    if not match:
        raise ValueError("write http://HOST:PORT or https://HOST:PORT, with USER:PASSWORD@ percent-encoded")
    url, (user, _, password) = parse_url(match[1] + match[3]), (match[2] or "").partition(":")
    login = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
    return UpstreamUrl(url.destination, url.scheme == "https", f"Basic {login}" if match[2] else None)


@dataclass(frozen=True)
class StoreUrl:
    label: str
    """Without the login."""
    url: str = field(repr=False)


def _parse_store(text: str) -> StoreUrl | None:
    if text.lower() == "sqlite":
        return None
    if not (match := re.fullmatch(r"(redis|valkey)(s?://)(?:[^/?#\s]*@)?([^/@?#\s]+)(/[0-9]{0,4})?", text)):
        raise ValueError(
            "write sqlite, or redis://[USER:PASSWORD@]HOST[:PORT][/DB], percent-encoded; rediss:// for TLS"
        )
    parse_host(split_authority(match[3])[0])
    return StoreUrl(f"redis{match[2]}{match[3]}{match[4] or ''}", "redis" + text.removeprefix(match[1]))


def _parse_instance(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,128}", text):
        raise ValueError("write up to 128 ASCII characters with no spaces")
    return text


class Spec(Struct, frozen=True):
    """How one setting is written."""

    default: str | None
    parse: Callable[[str], Any]
    metavar: str
    help: str
    group: str
    many: bool = False
    """Whether it may be repeated, or hold several values with commas between them."""

    def read(self, text: str | None) -> Any:
        if self.many:
            return tuple(self.parse(item) for item in map(str.strip, (text or "").split(",")) if item)
        return None if text is None else self.parse(text)


def _in_group(group: str) -> Callable[..., Any]:
    def setting(default: str | None, parse: Callable[[str], Any], metavar: str, help: str, many: bool = False) -> Any:
        spec = Spec(default, parse, metavar, help, group, many)
        return field(default=spec.read(default), metadata={"spec": spec})

    return setting


_basic, _access, _audit, _network, _limit = map(_in_group, ("Basics", "Access", "Audit log", "Network", "Limits"))
_export = _in_group("Webhook and export")
_POLICY_LIMITS = ("max_policy_size", "max_policy_values")


@dataclass(frozen=True, kw_only=True)
class Settings:
    policy: Path = _basic("egress.yaml", Path, "FILE", "The policy to enforce.")
    listen: Endpoint = _basic(
        "127.0.0.1:3128", parse_endpoint, "ADDR:PORT", "Where clients connect, by HTTP or SOCKS5."
    )
    admin: Endpoint = _basic(
        "127.0.0.1:9128", parse_endpoint, "ADDR:PORT", "Where metrics, health and the API are. Keep it from sandboxes."
    )
    admin_host: tuple[Host, ...] = _basic(
        None, _parse_admin_host, "NAME", "A name under which browsers may reach the admin listener.", many=True
    )
    state_dir: Path = _basic(".egressgate", Path, "DIR", "Where the CA, the admin token and the audit log are kept.")
    admin_token_file: Path | None = _basic(
        None, Path, "FILE", "The admin token. Default: one made in the state folder."
    )
    instance: str | None = _basic(
        None, _parse_instance, "NAME", "This proxy's name in its records. Default: the host name."
    )

    store: StoreUrl | None = _access("sqlite", _parse_store, "URL", "A Redis or Valkey that replicas share.")
    store_ca: Path | None = _access(None, Path, "FILE", "The CA of a rediss:// store.")
    ca_key_file: Path | None = _access(
        None, Path, "FILE", "The CA that replicas share, from `new-ca`. Default: one made in the state folder."
    )
    secrets: Path | None = _access(
        None, Path, "FILE", "Where credentials come from. Default: secrets.yaml in the state folder."
    )
    issuers: Path | None = _access(None, Path, "FILE", "The OIDC issuers whose tokens name workloads and people.")
    approval_timeout: float = _access("10m", parse_duration, "TIME", "How long a request waits for approval.")
    approval_webhook: str | None = _access(None, parse_own_url, "URL", "Where to announce requests that wait.")
    max_approvals: int = _access("20", parse_count, "N", "Requests that one agent may have waiting.")

    audit_log: Path | None = _audit(None, _parse_log, "FILE", "The log. Default: audit.jsonl in the state folder.")
    audit_stdout: bool = _audit("false", parse_switch, "", "Copy every record to standard output.")
    audit_paths: bool = _audit("false", parse_switch, "", "Record the path of each readable request, never its query.")
    audit_key_file: Path | None = _audit(None, Path, "FILE", "A key that makes the chain an HMAC.")
    audit_max_size: int = _audit("100MiB", parse_size, "SIZE", "The size at which the log is rotated.")
    audit_keep: int = _audit("10", parse_count, "N", "How many rotated files are kept, of the log and of --ocsf-file.")
    audit_refusal_burst: int = _audit(
        "1000",
        parse_count,
        "N",
        "Refusals, asks or DNS queries of each kind, per client, that are recorded one by one. More are counted.",
    )

    webhook: str | None = _export(
        None, parse_own_url, "URL", "Where to announce approvals, halts, metadata attempts and detected secrets."
    )
    webhook_events: tuple[Topic, ...] = _export(
        None, parse_topic, "KIND", f"What --webhook announces: {', '.join(Topic)}. Default: all.", many=True
    )
    webhook_key_file: Path | None = _export(
        None, Path, "FILE", "The key that signs the webhook's messages. Default: one made in the state folder."
    )
    otlp: str = _export(
        "auto",
        _parse_otlp,
        "auto|on|off",
        "Whether to send the audit log to the OTEL_* collector. auto: if a variable is about logs.",
    )
    ocsf_file: Path | None = _export(None, _parse_ocsf_file, "PATH", "A file to copy the audit log to, as OCSF events.")

    dns_listen: Endpoint | None = _network(
        None, parse_endpoint, "ADDR:PORT", "Where to be the sandboxes' resolver, which forwards nothing."
    )
    direct: Address | Literal["off"] | None = _network(
        None,
        _parse_direct,
        "ADDR|off",
        "Where to take TLS on 443 and HTTP on 80 from clients that know no proxy. Default: with --dns-listen ADDR:53.",
    )
    upstream: UpstreamUrl | None = _network(
        None, _parse_upstream, "URL", "A corporate proxy to send everything through."
    )
    upstream_ca: tuple[Path, ...] = _network(None, Path, "FILE", "The CA of an https:// upstream proxy.", many=True)
    upstream_except: tuple[Pattern, ...] = _network(
        None, parse_pattern, "HOST", "A name, wildcard or range that is reached without the upstream.", many=True
    )
    resolver: tuple[Endpoint, ...] = _network(
        None, _parse_resolver, "ADDR[:PORT]", "A DNS server to ask instead of the system's.", many=True
    )
    hosts_file: Path = _network("/etc/hosts", Path, "FILE", "Names that are answered without DNS.")
    host_gateway: Host = _network("host.docker.internal", parse_host, "HOST", "What host-gateway means in resolves_to.")
    sandbox_subnet: tuple[Network, ...] = _network(
        None, parse_network, "CIDR", "A network that sandboxes are on, and that is never dialled.", many=True
    )
    fake_ip_range: tuple[Network, ...] = _network(
        None, _parse_fake_ip_range, "CIDR", f"Where a VPN puts every name: {FAKE_IP_RANGE}, or a part.", many=True
    )
    origin_ca: tuple[Path, ...] = _network(
        None, Path, "FILE", "A CA that the proxy and sandboxes trust for origins, beside the public ones.", many=True
    )

    max_head: int = _limit("64KiB", parse_size, "SIZE", "The largest request head, inside TLS too.")
    max_body: int = _limit("32MiB", parse_size, "SIZE", "The largest body that a content rule holds, decompressed.")
    max_held: int = _limit("512MiB", parse_size, "SIZE", "What all requests may make it hold. Beyond it, senders wait.")
    max_client_hello: int = _limit("32KiB", parse_size, "SIZE", "The largest TLS ClientHello.")
    head_timeout: float = _limit("15s", parse_duration, "TIME", "The time to send a head or a ClientHello.")
    dns_timeout: float = _limit("5s", parse_duration, "TIME", "The time to resolve a name.")
    connect_timeout: float = _limit("10s", parse_duration, "TIME", "The time to reach an origin.")
    idle_timeout: float = _limit("15m", parse_duration, "TIME", "How long a connection may be silent both ways.")
    drain_delay: float | None = _limit(
        None, parse_duration, "TIME", "How long new connections are still taken after SIGTERM, with /readyz failing."
    )
    drain_timeout: float = _limit("25s", parse_duration, "TIME", "How long open connections may go on after SIGTERM.")
    max_client_connections: int = _limit("1024", parse_count, "N", "Open connections per client address.")
    max_connections: int = _limit("16384", parse_count, "N", "Open connections in all.")
    max_policy_size: int = _limit(
        format_size(MAX_SIZE).replace(" ", ""), parse_size, "SIZE", "The largest policy, with its includes."
    )
    max_policy_values: int = _limit(
        str(MAX_VALUES), parse_count, "N", "The most values in a policy, with its aliases expanded."
    )

    project: Path = Path()
    """The project's folder. It is the current one, or one above it."""
    in_project: tuple[Path, ...] = ()
    """The paths that nobody named, and that were put in a project above the current folder."""

    @classmethod
    def read(cls, given: Mapping[str, str | None]) -> Self:
        """Settings from their text. What is missing, None or empty keeps its default, in the project's folder."""
        values: dict[str, Any] = {}
        # Whatever reads the policy must agree with the proxy on how large that may be.
        sizes = {name: given.get(name) or os.environ.get(variable(name)) for name in _POLICY_LIMITS}
        for name, text in {**given, **sizes}.items():
            try:
                if text:
                    values[name] = SPECS[name].read(text.strip())
            except ValueError as error:
                raise SetupError(f"Bad value for {flag(name)}: {error}.") from None
        settings = cls(**values)
        return settings if "policy" in values else settings.for_project(find_project(cls.policy.name))

    def for_project(self, folder: Path) -> Self:
        """Return the settings with the policy and the state folder in this folder, unless they were named."""
        if folder == self.project:
            return self
        unnamed = (name for name in ("policy", "state_dir") if not self.is_named(name))
        paths: dict[str, Any] = {name: folder / getattr(Settings, name) for name in unnamed}
        return replace(self, project=folder, in_project=tuple(paths.values()), **paths)

    def is_named(self, setting: str) -> bool:
        """Return whether the user gave this path, if only by the default's own name."""
        return all(getattr(self, setting) is not each for each in (getattr(Settings, setting), *self.in_project))

    def policy_loader(self) -> "PolicyLoader":
        from egressgate.proxy.policy.load.loader import PolicyLoader  # Starting a sandbox does not wait for this.

        return PolicyLoader(self.policy, self.max_policy_size, self.max_policy_values)

    def load_policy(
        self, before_read: Callable[[Path], object] = lambda path: None, files: Files = ON_DISK, *, strict: bool = False
    ) -> "Policy":
        """As in a proxy, a team whose file does not load comes with its `problems` and no rules, unless `strict`."""
        return self.policy_loader().load(files, before_read, strict=strict)

    @property
    def limits(self) -> ConnectionLimits:
        return ConnectionLimits(**{name: getattr(self, name) for name in ConnectionLimits.__struct_fields__})

    @property
    def audit_path(self) -> Path:
        return self.audit_log or self.state_dir / "audit.jsonl"

    @property
    def export_keys(self) -> list[Path]:
        """The secret files of the webhook and of export, which no sandbox may see."""
        return [*filter(None, [self.webhook_key_file]), *OtelVariables(os.environ).files(*SECRET_FILES).values()]

    @property
    def export_files(self) -> list[Path]:
        """The other files of export, which no sandbox may change."""
        return [*filter(None, [self.ocsf_file]), *OtelVariables(os.environ).files(*PUBLIC_FILES).values()]

    @property
    def instance_name(self) -> str:
        return self.instance or socket.gethostname()


SPECS: dict[str, Spec] = {setting.name: setting.metadata["spec"] for setting in fields(Settings) if setting.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "EGRESSGATE_" + name.upper()
