"""For stock mitmproxy: mitmdump -s "$(egressgate addon-path)" --set egress_policy=egress.yaml

This file is alone in its folder because mitmproxy puts that folder first on the import path.
"""

from egressgate.proxy.server.standalone import Standalone

addons = [Standalone()]
