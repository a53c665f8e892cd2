"""The `scan` key: which kinds of secret a rule looks for in requests."""

from enum import StrEnum, auto

from msgspec import Struct


class SecretKind(StrEnum):
    """What `scan: secrets` looks for."""

    PROXY_SECRET = auto()
    """One from the operator's secrets file. No rule can be exempt from this kind."""
    PRIVATE_KEY = auto()
    AGE_KEY = auto()
    ANTHROPIC_KEY = auto()
    AWS_ACCESS_KEY = auto()
    AZURE_STORAGE_KEY = auto()
    DIGITALOCEAN_TOKEN = auto()
    DOCKER_TOKEN = auto()
    GITHUB_TOKEN = auto()
    GITLAB_TOKEN = auto()
    GOOGLE_API_KEY = auto()
    GOOGLE_OAUTH = auto()
    HUGGINGFACE_TOKEN = auto()
    NPM_TOKEN = auto()
    OPENAI_KEY = auto()
    PYPI_TOKEN = auto()
    SENDGRID_KEY = auto()
    SLACK_TOKEN = auto()
    STRIPE_KEY = auto()
    VAULT_TOKEN = auto()


class Scan(Struct, frozen=True):
    exempt: tuple[SecretKind, ...] = ()
    redacts: bool = False
    """Whether a secret is overwritten and the request forwarded. Otherwise the request is refused."""

    def __str__(self) -> str:
        text = "for secrets to redact" if self.redacts else "for secrets"
        return f"{text}, except {', '.join(self.exempt)}" if self.exempt else text
