"""Reads from a service on the Docker host and counts its runs in Redis, both through the proxy."""

import os
from http.client import HTTPConnection
from urllib.parse import urlsplit
from urllib.request import urlopen

print("host says:", urlopen("http://host.docker.internal:8000/").read(60).decode())

# Redis is not HTTP, so ask the proxy for a tunnel and speak through that.
tunnel = HTTPConnection(urlsplit(os.environ["HTTPS_PROXY"]).netloc)
tunnel.set_tunnel("database", 6379)
tunnel.connect()
tunnel.sock.sendall(b"INCR runs\r\n")
print("run number:", tunnel.sock.recv(100).decode().strip(":\r\n"))
