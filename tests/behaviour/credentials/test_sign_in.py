"""The console's sign-in, at a provider that is as strict as Okta about how a client names itself."""

from contextlib import closing

import httpx
import pytest
import yaml

from tests.lab.issuers import Platform


@pytest.mark.parametrize("sign_in", [{"client_secret_file": "client-secret"}, {"scope": "openid"}])
def test_the_client_is_named_once_and_a_refusal_shows_its_error(start, tmp_path, sign_in):
    with closing(Platform()) as platform:
        entry = {"issuer": platform.url, "audience": "egressgate", "scopes": {"security": ["all"]}, "sign_in": sign_in}
        (tmp_path / "client-secret").write_text("any-will-do\n")
        (path := tmp_path / "issuers.yaml").write_text(yaml.safe_dump({"issuers": [entry]}))
        url = f"http://127.0.0.1:{start(issuers=path).admin_port}"

        def redeem(code):
            body = {"code": code, "verifier": "v", "nonce": "n", "redirect_uri": url}
            return httpx.post(f"{url}/sign-in", json=body, trust_env=False).json()

        token = platform.token(groups=["security"], email="oncall@corp.example", nonce="n")
        assert redeem(token) == {"token": token}
        assert "answered 400 with the error invalid_grant" in redeem("spent")["error"]
