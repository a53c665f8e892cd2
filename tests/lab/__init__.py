"""Real parts for the tests: origins, a resolver, clients and the proxy as a process. All stay on loopback."""
