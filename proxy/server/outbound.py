"""The ways out that the settings describe: the corporate proxy, and the proxy's own calls."""

from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.net.client import OutboundClient
from egressgate.proxy.net.resolver import HostsFile, Resolver
from egressgate.proxy.net.upstream import Upstream
from egressgate.proxy.server.settings import Settings


def outbound_of(settings: Settings, resolver: Resolver | None = None) -> OutboundClient:
    return OutboundClient(_upstream(settings, resolver), settings.origin_ca)


def _upstream(settings: Settings, resolver: Resolver | None) -> Upstream | None:
    url = settings.upstream
    if settings.upstream_ca and not (url and url.tls):
        raise SetupError("--upstream-ca is for an https:// --upstream. If it re-signs traffic, give --origin-ca.")
    if settings.upstream_except and not url:
        raise SetupError("--upstream-except needs --upstream. Without it, everything would go direct.")
    if url is None:
        return None
    resolver = resolver or Resolver(settings.resolver, HostsFile(settings.hosts_file), settings.dns_timeout)
    return Upstream(url, settings.upstream_ca, settings.upstream_except, resolver, settings.connect_timeout)
