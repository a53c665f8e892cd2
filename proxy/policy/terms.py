"""The terms that a policy may set beside its hosts: its mode, and a rule's `credential`, `limits` and `scan`."""

import base64
import re
from enum import StrEnum, auto
from typing import Literal

from msgspec import Struct

from egressgate.proxy.common.units import format_size, parse_count, parse_duration, parse_size

PLACEHOLDER = "added-by-egressgate"
"""The dummy value of a `placeholder` variable."""
_AWS_PLACEHOLDERS = {
    "AWS_ACCESS_KEY_ID": PLACEHOLDER,
    "AWS_SECRET_ACCESS_KEY": PLACEHOLDER,
    "AWS_EC2_METADATA_DISABLED": "true",
}

type LimitKind = Literal["requests", "upload", "tokens"]

_PERIODS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}

MARKER = b"SECRET_REDACTED_BY_EGRESSGATE_DO_NOT_WRITE_THIS_BACK"
"""What `scan: redact` puts in a secret's place. No format needs to escape it, and it says nothing about the secret."""


class Mode(StrEnum):
    ENFORCE = "enforce"
    REPORT = "report"


class Credential(Struct, frozen=True, cache_hash=True):
    secret: str
    """The name of a secret in the operator's secrets file. The policy never holds a secret or its source."""
    header: str = "Authorization"
    value: str = "Bearer {secret}"
    basic: str | None = None
    placeholder: str | None = None
    keep: tuple[str, ...] = ()
    """The headers and query parameters in which the sandbox may send a credential of its own."""
    query: str | None = None
    """The query parameter that carries the secret, in place of `header`."""
    sigv4: tuple[str, ...] = ()
    """The AWS services for which requests are signed with the secret."""

    @property
    def place(self) -> str:
        """Return the name of the header or the query parameter that it fills."""
        return self.query or self.header

    @property
    def variables(self) -> dict[str, str]:
        """Return the dummy values that a sandbox needs, since an SDK will not start without a key."""
        return (_AWS_PLACEHOLDERS if self.sigv4 else {}) | ({self.placeholder: PLACEHOLDER} if self.placeholder else {})

    def header_value(self, secret: str) -> str:
        """Return the value of its header or its query parameter."""
        if self.basic is None:
            return self.value.replace("{secret}", secret)
        return "Basic " + base64.b64encode(f"{self.basic}:{secret}".encode()).decode()


class Secret(Struct, frozen=True):
    """A secret's value. AWS's has a key id too, and perhaps a session token."""

    text: str
    key_id: str | None = None
    session_token: str | None = None

    @property
    def parts(self) -> list[str]:
        return [part for part in (self.text, self.key_id, self.session_token) if part]

    def __repr__(self) -> str:
        return "Secret()"


class Rate(Struct, frozen=True):
    amount: int
    seconds: float

    def describe(self, *, as_size: bool) -> str:
        period = next((name for name, seconds in _PERIODS.items() if seconds == self.seconds), f"{self.seconds:g} s")
        return f"{format_size(self.amount) if as_size else self.amount} per {period}"


class Limits(Struct, frozen=True):
    requests: Rate | None = None
    upload: Rate | None = None
    tokens: Rate | None = None

    def __str__(self) -> str:
        rates = (("requests", self.requests), ("upload", self.upload), ("tokens", self.tokens))
        return ", ".join(f"{what} {rate.describe(as_size=what == 'upload')}" for what, rate in rates if rate)


def parse_rate(text: str, *, as_size: bool) -> Rate:
    amount, slash, period = (part.strip().lower() for part in text.partition("/"))
    try:
        if not slash:
            raise ValueError(text)
        name = next((name for name in _PERIODS if period in (name, name + "s", name[0], name[:3])), None)
        seconds = _PERIODS[name] if name else parse_duration(period if re.search("[a-z]", period) else "")
        return Rate((parse_size if as_size else parse_count)(amount), seconds)
    except ValueError:
        example = "10MiB/hour" if as_size else "60/minute"
        raise ValueError(
            f"write an amount above zero and a period, such as {example} (or second, day, week, 10m)"
        ) from None


class SecretKind(StrEnum):
    """What a scan looks for."""

    PROXY_SECRET = auto()
    """One from the operator's secrets file. No rule can be exempt from this kind."""
    PRIVATE_KEY = auto()
    AGE_KEY = auto()
    ANTHROPIC_KEY = auto()
    AWS_ACCESS_KEY = auto()
    AZURE_STORAGE_KEY = auto()
    BEDROCK_KEY = auto()
    DIGITALOCEAN_TOKEN = auto()
    DOCKER_TOKEN = auto()
    ENTRA_SECRET = auto()
    GITHUB_TOKEN = auto()
    GITLAB_TOKEN = auto()
    GOOGLE_API_KEY = auto()
    GOOGLE_OAUTH = auto()
    GROQ_KEY = auto()
    HUGGINGFACE_TOKEN = auto()
    NPM_TOKEN = auto()
    OPENAI_KEY = auto()
    OPENROUTER_KEY = auto()
    PYPI_TOKEN = auto()
    SENDGRID_KEY = auto()
    SLACK_TOKEN = auto()
    SLACK_WEBHOOK = auto()
    STRIPE_KEY = auto()
    VAULT_TOKEN = auto()
    XAI_KEY = auto()


class Scan(Struct, frozen=True):
    exempt: tuple[SecretKind, ...] = ()
    redacts: bool = False
    """Whether a secret is overwritten and the request forwarded. Otherwise the request is refused."""

    def __str__(self) -> str:
        text = "for secrets to redact" if self.redacts else "for secrets"
        return f"{text}, except {', '.join(self.exempt)}" if self.exempt else text
