"""How a platform's token is offered at the proxy's port, as both sides know it."""

EXCHANGE_PATH = "/.well-known/egressgate/token"
RENEW_HEADER = "Egressgate-Renew"
