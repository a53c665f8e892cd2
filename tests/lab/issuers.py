"""Mocks of the services that mint tokens. Each checks its caller as the real one is documented to."""

import base64
import json
import secrets
import time
from datetime import UTC, datetime
from functools import cache
from urllib.parse import parse_qsl, unquote_plus

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.lab.origins import Handler, Web, server_context


@cache
def rsa_key(name):
    return rsa.generate_private_key(65537, 2048)


def pem(key):
    forms = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    return key.private_bytes(*forms).decode()


class Mint(Web):
    """An OAuth token endpoint, GitHub's for Apps, and STS. It is at localhost, which needs no resolver."""

    def __init__(self, life=3600, **options):
        self.life, self.client_secret, self.trouble = life, f"{secrets.token_hex(12)}+/:", None
        self.asked, self.expiries, self.role_keys = [], {}, None
        super().__init__(handler=_Minting, **{"tls": server_context("localhost")} | options)
        self.url = f"https://localhost:{self.port}"
        self.release.set()

    def new_token(self):
        self.expiries[token := f"minted-{secrets.token_hex(16)}"] = time.time() + self.life
        return token

    def honours(self, authorization):
        scheme, _, token = (authorization or "").partition(" ")
        token = base64.b64decode(token).decode().partition(":")[2] if scheme == "Basic" else token
        return time.time() < self.expiries.get(token, 0)

    def oauth2(self, **more):
        return {
            "oauth2": {"token_url": f"{self.url}/token", "client_id": "gate", "client_secret": {"env": "CLIENT"}} | more
        }

    def github_app(self, folder, **more):
        (folder / "app.pem").write_text(pem(rsa_key("app")))
        key = {"file": str(folder / "app.pem")}
        return {"github_app": {"app_id": 12, "installation": 34, "key": key, "api_url": self.url} | more}


class _Minting(Handler):
    def do_POST(self):
        mint, body = self.server, b"".join(self.body()).decode()
        mint.asked.append(asked := json.loads(body) if body.startswith("{") else dict(parse_qsl(body)))
        mint.release.wait(60)
        until = datetime.fromtimestamp(time.time() + mint.life, UTC).isoformat()
        if mint.trouble:
            self.answer(mint.client_secret.encode(), mint.trouble, Location="/elsewhere")
        elif self.path == "/token" and self._client(asked) == ("gate", mint.client_secret):
            self.answer(json.dumps({"access_token": mint.new_token(), "expires_in": mint.life}).encode())
        elif self.path == "/app/installations/34/access_tokens":
            claims = jwt.decode(
                self.headers["Authorization"].split()[1], rsa_key("app").public_key(), ["RS256"], issuer="12"
            )
            assert claims["exp"] <= time.time() + 600
            self.answer(json.dumps({"token": mint.new_token(), "expires_at": until}).encode(), 201)
        elif asked.get("Action") == "AssumeRole":
            keys = "".join(
                f"<{name}>{value}</{name}>" for name, value in (mint.role_keys | {"Expiration": until}).items()
            )
            result = f"<AssumeRoleResult><Credentials>{keys}</Credentials></AssumeRoleResult>"
            self.answer(f"<AssumeRoleResponse>{result}</AssumeRoleResponse>".encode())
        else:
            refusal = {"error": "invalid_client", "error_description": f"It is not {mint.client_secret}."}
            self.answer(json.dumps(refusal).encode(), 401)

    def _client(self, form):
        if login := self.headers["Authorization"]:
            return tuple(map(unquote_plus, base64.b64decode(login.split()[1]).decode().split(":")))
        return form.get("client_id"), form.get("client_secret")


def guarded_by(mint, handler=None):
    """Return a handler that wants one of the mint's live tokens. The usual one carelessly repeats it."""

    class Guarded(handler or Handler):
        def do_GET(self):
            if not mint.honours(given := self.headers["Authorization"]):
                self.answer(b"", 401)
            elif handler:
                getattr(handler, f"do_{self.command}")(self)
            else:
                self.answer(f"hello, {given}".encode())

        do_POST = do_GET

    return Guarded


class Platform(Web):
    """An OIDC issuer whose tokens have the claims of a GitHub Actions job."""

    def __init__(self):
        self.key_names = ["first"]
        super().__init__(handler=_Discovery, tls=server_context("localhost"))
        self.url = f"https://localhost:{self.port}"

    def entry(self, **more):
        usual = {"issuer": self.url, "audience": "egressgate", "claims": {"repository_owner_id": 65}}
        return usual | {"agent": "ci-{repository_id}", "principal": "{actor}"} | more

    def token(self, key="first", kid=None, **changes):
        now = int(time.time())
        claims = {"iss": self.url, "aud": "egressgate", "iat": now, "nbf": now, "exp": now + 300, "actor": "builder"}
        claims |= {"sub": "repo:acme/app:ref:refs/heads/main", "repository_owner_id": "65", "repository_id": "74"}
        claims = {name: value for name, value in (claims | changes).items() if value is not None}
        return jwt.encode(claims, rsa_key(key), "RS256", {"kid": kid or key})


class _Discovery(Handler):
    def do_GET(self):
        platform = self.server
        keys = [
            jwt.algorithms.RSAAlgorithm.to_jwk(rsa_key(name).public_key(), as_dict=True) | {"kid": name}
            for name in platform.key_names
        ]
        discovery = {"issuer": platform.url, "jwks_uri": f"{platform.url}/keys"}
        discovery |= {"authorization_endpoint": f"{platform.url}/authorize", "token_endpoint": f"{platform.url}/token"}
        self.answer(json.dumps({"keys": keys} if self.path == "/keys" else discovery).encode())

    def do_POST(self):
        """Trade a code, which here is the ID token itself. As Okta does, it wants the client named just once."""
        form = dict(parse_qsl(b"".join(self.body()).decode()))
        if ("client_id" in form) == ("Authorization" in self.headers):
            self.answer(b'{"error": "invalid_request"}', 401)
        elif form["code"] == "spent":
            self.answer(b'{"error": "invalid_grant"}', 400)
        else:
            self.answer(json.dumps({"id_token": form["code"]}).encode())
