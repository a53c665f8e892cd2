"""Trading a platform's token for a proxy token. It opens access, so it counts only once it is on record and saved."""

import re
import time

from msgspec.structs import replace

from egressgate.proxy.access.federation import Federation, Verified
from egressgate.proxy.access.issuers import fill
from egressgate.proxy.access.store import tokens
from egressgate.proxy.access.store.tokens import Token
from egressgate.proxy.access.store.writer import StoreError, WriteConflict
from egressgate.proxy.audit.chain import Record
from egressgate.proxy.common.rates import RateLimit
from egressgate.proxy.common.text import printable
from egressgate.proxy.common.units import format_time
from egressgate.proxy.gate import denials
from egressgate.proxy.gate.connection import Connection
from egressgate.proxy.gate.denials import Denial
from egressgate.proxy.gate.judge import Judge
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.net.client import CallFailed
from egressgate.proxy.policy.agents import parse_agent
from egressgate.proxy.policy.decision import Decision, Reason, Refused

_OURS = re.compile(f"{tokens.PREFIX}[0-9a-f]{{48}}")
_BARRED = Denial(Reason.REVOKED, "This agent's token was revoked. `token revoke --agent NAME --release` lets it back.")
_HAS_A_NAME = Denial(
    Reason.BAD_TOKEN, "This sandbox has an identity already. A second would free it of its taints, or of its own hosts."
)
_NOT_ITS_OWN = Denial(Reason.BAD_TOKEN, "The token to renew is not one that this identity was given.")


class TokenExchange:
    def __init__(self, federation: Federation, judge: Judge, recorder: Recorder) -> None:
        self._federation, self._judge, self._store, self._recorder = federation, judge, judge.store, recorder
        self._by_client, self._by_agent = RateLimit(100, 0.2), RateLimit(20, 5)

    async def trade(self, connection: Connection, offered: str, renewed: str | None) -> Record:
        """Return a new token, or give `renewed` a new life. Raise `Refused`, which is on record."""
        who = connection.describe()
        self._check_rate(who, self._by_client, connection.client)
        try:
            verified = await self._federation.verify(offered, as_person=False)
            agent, principal = _identity(verified)
        except ValueError as error:
            raise self._refuse(
                who, Denial(Reason.BAD_TOKEN, f"The platform's token is not accepted: {error}.")
            ) from None
        except CallFailed as error:
            raise self._refuse(who, Denial(Reason.ORIGIN_ERROR, f"The token cannot be checked: {error}.")) from None
        who |= {"agent": agent, "principal": principal}
        self._check_rate(who, self._by_agent, agent)
        self._store.halts.note_address(agent, connection.client)
        await self._store.catch_up()
        if denial := self._why_not(agent, connection.token):
            raise self._refuse(who, denial)
        # A token that expired while the proxy was away is made again, since its workload may be unable to take another.
        secret, key = (renewed, tokens.key_of(renewed)) if renewed else tokens.new_secret(tokens.PREFIX)
        issuer, expires = verified.entry.keys.issuer, time.time() + verified.entry.ttl
        token = Token(id=key[:12], agent=agent, principal=principal, expires=expires, issuer=issuer)
        earlier = self._store.tokens.find(secret)
        if not _OURS.fullmatch(secret) or (earlier and replace(earlier, expires=expires) != token):
            raise self._refuse(who, _NOT_ITS_OWN)
        record = who | {"token": token.id, "expires": format_time(expires), "actor": issuer}
        await self._issue(key, token, {"action": "renewed" if earlier else "issued"} | record, who)
        return {"token": secret, "id": token.id, "agent": agent, "principal": principal, "ttl": verified.entry.ttl}

    async def _issue(self, key: str, token: Token, record: Record, who: Record) -> None:
        if not self._recorder.write_ahead("token", record):
            raise self._refuse(who, denials.UNRECORDED)
        try:
            await self._store.tokens.issue(key, token)
        except (StoreError, WriteConflict):
            self._recorder.write("token", record | {"action": "undone"})
            raise self._refuse(who, denials.STORE_UNREACHABLE) from None

    def _why_not(self, agent: str, bound: Token | None) -> Denial | None:
        """`bound` is the token of the client's address."""
        if self._store.failing or self._store.stale:
            return denials.STORE_UNREACHABLE
        if self._store.halts.stops_agent(agent):
            return denials.HALTED
        if bound and bound.agent != agent:
            subject = self._judge.subject(bound)
            if self._judge.policy.gives_taints or subject.taints or subject.hosts:
                return _HAS_A_NAME
        return _BARRED if self._store.is_barred(agent) else None

    def _check_rate(self, who: Record, limit: RateLimit, key: str) -> None:
        if not limit.allows(key):
            denial = Denial(Reason.REQUEST_LIMIT, "Too many tokens are being exchanged. Keep each until it runs out.")
            raise self._refuse(who, denial, retry_after=max(round(limit.seconds), 1))

    def _refuse(self, who: Record, denial: Denial, retry_after: int | None = None) -> Refused:
        decision = replace(Decision.refusal(*denial), retry_after=retry_after)
        self._recorder.refused(who, decision, {"via": "exchange"})
        return Refused(decision)


def _identity(verified: Verified) -> tuple[str, str]:
    entry, claims = verified
    assert entry.agent
    return parse_agent(fill(entry.agent, claims)), printable(fill(entry.principal, claims), 200)
