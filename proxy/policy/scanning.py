"""The `scan` key: which kinds of secret a rule looks for in requests."""

from enum import StrEnum, auto

from msgspec import Struct

MARKER = b"SECRET_REDACTED_BY_EGRESSGATE_DO_NOT_WRITE_THIS_BACK"
"""What `scan: redact` puts in a secret's place. No format needs to escape it, and it says nothing about the secret."""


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
