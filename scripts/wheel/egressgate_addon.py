"""egressgate's mitmproxy addon, at the path that release 0.1.0 printed. `egressgate addon-path` has the new one."""

from egressgate.proxy.server.standalone import Standalone

addons = [Standalone()]
