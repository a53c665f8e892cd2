"""An MCP server that knows nothing of egressgate."""

import urllib.error
import urllib.request

from mcp.server import MCPServer

server = MCPServer("fetch")


@server.tool()
def fetch(url: str) -> str:
    try:
        return urllib.request.urlopen(url).read().decode()
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"


server.run()
