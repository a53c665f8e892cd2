"""Putting secrets into a request: a rule's, in place of the sandbox's own, and the corporate proxy's login."""

import hashlib
from urllib.parse import quote

from egressgate.proxy.content.masking import BlockMasker, Masker
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.request_permit import RequestPermit
from egressgate.proxy.http.filters.base import Filter, decompress, read_whole, sent
from egressgate.proxy.http.filters.redaction import compiled, redact
from egressgate.proxy.http.messages import Headers, Request, Response
from egressgate.proxy.net.endpoints import UpstreamError
from egressgate.proxy.policy.aws_requests import Unsignable, signing_of
from egressgate.proxy.policy.decision import Reason
from egressgate.proxy.policy.stripping import stripper_for
from egressgate.proxy.policy.terms import Credential, Secret

_EMPTY = hashlib.sha256().hexdigest()


class AddCredentials(Filter):
    def __init__(self, permit: RequestPermit, credentials: tuple[Credential, ...]) -> None:
        self.permit, self._credentials, self._stripper = permit, credentials, stripper_for(*credentials)
        self._added: list[Credential] = []

    async def request(self, request: Request) -> None:
        stripper, secrets = self._stripper, self.permit.secrets
        fields, target = stripper.headers(request.headers.fields), stripper.target(request.target)
        self._added = [each for each in self._credentials if stripper.adds_secret(each, fields, target)]
        for credential in self._added:
            value = credential.header_value(secrets[credential.secret].text)
            if credential.query:
                # An origin ends the query at a fragment, and might then show the rest where nothing redacts it.
                target = target.partition("#")[0]
                target += f"{'&' if '?' in target else '?'}{credential.query}={quote(value, safe='')}"
            elif not credential.sigv4:
                fields.append((credential.header, value))
        request.target, request.headers = target, Headers(fields)
        request.pool_key = (self._credentials, *secrets.values())
        if request.has_body:
            request.change_trailers(stripper.headers)

    async def response(self, response: Response) -> None:
        if response.status == 401:
            for credential in self._added:
                self.permit.secret_rejected(credential.secret)


class SignAgain(AddCredentials):
    """Signs with the real keys what the sandbox signed with dummy ones. A body is held only if it has no digest."""

    async def request(self, request: Request) -> None:
        from egressgate.proxy.content import sigv4

        permit, credential = self.permit, next(each for each in self._credentials if each.sigv4)
        try:
            signing = signing_of(request.for_rules(), credential.sigv4)
        except Unsignable as error:  # The gate has looked, but another addon may have changed it since.
            raise permit.refuse(Denial(Reason.UNSAFE_FOR_CREDENTIAL, f"It cannot be signed: {error}.")) from None
        await super().request(request)
        digest = signing.digest or _EMPTY
        if request.has_body and not signing.digest:
            body = await read_whole(permit.account, request, decodes=False)
            digest = (await permit.account.run(lambda: hashlib.sha256(body), is_quick=len(body) <= 2**20)).hexdigest()
            request.set_body(sent(permit.account, body), len(body))
        fields, secret = request.headers.without(sigv4.REPLACED).fields, permit.secrets[credential.secret]
        request.headers = Headers(
            [*fields, *sigv4.sign(request.method, request.target, fields, signing, digest, secret)]
        )


class ThroughUpstream(Filter):
    @property
    def _authorization(self) -> str | None:
        upstream = self.permit.services.upstream
        return upstream.authorization if upstream else None

    async def request(self, request: Request) -> None:
        request.target = f"http://{str(self.permit.destination).removesuffix(':80')}{request.target}"
        if self._authorization:
            request.headers = request.headers.replacing("Proxy-Authorization", self._authorization)

    async def response(self, response: Response) -> None:
        if response.status == 407 or "x-squid-error" in response.headers:
            error = UpstreamError.of_status(response.status)
            raise self.permit.fail(error.reason, str(error))
        # An error may be the upstream's own page, and those often quote the request, with the login.
        if response.status >= 400 and self._authorization:
            login = Secret(self._authorization.removeprefix("Basic ").rstrip("="))
            searches, is_decoded = compiled((Credential("upstream"), login)), decompress(self.permit.account, response)
            masker = BlockMasker(searches.in_bodies, None) if is_decoded else Masker(searches.in_bodies)
            redact(self.permit, response, searches, masker)
