"""What keys look like, from the prefixes and lengths that their vendors document."""

import re
from typing import NamedTuple

from egressgate.proxy.policy.scanning import SecretKind


class Shape(NamedTuple):
    kind: SecretKind
    anchors: tuple[bytes, ...]
    """Every match holds one of these, at or near its start."""
    pattern: re.Pattern[bytes]


def _shape(kind: SecretKind, prefixes: str, rest: str, before: str = "") -> Shape:
    anchors = tuple(prefix.encode() for prefix in prefixes.split())
    return Shape(
        kind, anchors, re.compile(b"%s(?:%s)%s" % (before.encode(), b"|".join(map(re.escape, anchors)), rest.encode()))
    )


_ALNUM, _URL_SAFE, _BASE64 = "[A-Za-z0-9]", r"[\w-]", "[A-Za-z0-9+/]"
# A header alone is no key, since programs that read keys have it too. An encrypted key has a few lines before its data.
_KEY_DATA = rf"(?:[\s\"'+,]|(?:Proc-Type|DEK-Info|Version|Comment): [^\n]{{0,100}}\n){{0,200}}{_BASE64}{{48}}"

WELL_KNOWN = (
    _shape(
        SecretKind.PRIVATE_KEY, "KEY----- BLOCK-----", _KEY_DATA, before="BEGIN[ +A-Z0-9]{0,20}PRIVATE[ +](?:KEY[ +])?"
    ),
    _shape(SecretKind.AGE_KEY, "AGE-SECRET-KEY-1", "[0-9A-Z]{58}"),
    _shape(SecretKind.ANTHROPIC_KEY, "sk-ant-", rf"[a-z]{{2,8}}\d\d-{_URL_SAFE}{{40}}"),
    _shape(SecretKind.AWS_ACCESS_KEY, "AKIA ASIA", "[A-Z0-9]{16}(?=[^A-Z0-9])", before="(?<![A-Z0-9])"),
    _shape(SecretKind.AZURE_STORAGE_KEY, "AccountKey=", f"{_BASE64}{{86}}"),
    _shape(SecretKind.DIGITALOCEAN_TOKEN, "dop_v1_ doo_v1_ dor_v1_", "[0-9a-f]{64}"),
    _shape(SecretKind.DOCKER_TOKEN, "dckr_pat_ dckr_oat_", f"{_URL_SAFE}{{27}}"),
    _shape(SecretKind.GITHUB_TOKEN, "ghp_ gho_ ghu_ ghs_ ghr_", rf"(?:{_ALNUM}{{36}}|\d{{1,12}}_eyJ[\w.-]{{60}})"),
    _shape(SecretKind.GITHUB_TOKEN, "github_pat_", f"{_ALNUM}{{22}}_?{_ALNUM}{{40}}"),
    _shape(
        SecretKind.GITLAB_TOKEN, "glpat- gldt- glrt- glptt- gloas-", f"(?=[a-z_-]{{0,19}}[A-Z0-9]){_URL_SAFE}{{20}}"
    ),
    _shape(SecretKind.GOOGLE_API_KEY, "AIzaSy", f"{_URL_SAFE}{{33}}"),
    _shape(SecretKind.GOOGLE_OAUTH, "GOCSPX-", f"{_URL_SAFE}{{28}}"),
    _shape(SecretKind.GOOGLE_OAUTH, "ya29.", r"[\w.-]{60}"),
    _shape(SecretKind.HUGGINGFACE_TOKEN, "hf_", f"{_ALNUM}{{34}}(?=[^A-Za-z0-9])", before="(?<![A-Za-z0-9_])"),
    _shape(SecretKind.NPM_TOKEN, "npm_", f"{_ALNUM}{{36}}"),
    _shape(SecretKind.OPENAI_KEY, "sk-proj- sk-svcacct- sk-admin-", f"{_URL_SAFE}{{40}}"),
    _shape(SecretKind.OPENAI_KEY, "T3BlbkFJ", f"{_ALNUM}{{20}}", before=f"sk-{_ALNUM}{{20}}"),
    _shape(SecretKind.PYPI_TOKEN, "pypi-AgE", f"{_URL_SAFE}{{60}}"),
    _shape(SecretKind.SENDGRID_KEY, "SG.", rf"{_URL_SAFE}{{22}}\.{_URL_SAFE}{{43}}"),
    _shape(SecretKind.SLACK_TOKEN, "xoxb- xoxp- xapp-", r"\d[A-Za-z0-9-]{38}"),
    _shape(SecretKind.STRIPE_KEY, "sk_live_ rk_live_", f"{_ALNUM}{{24}}"),
    _shape(SecretKind.VAULT_TOKEN, "hvs. hvb.", f"{_URL_SAFE}{{80}}"),
)
PLACEHOLDER = re.compile(rb"EXAMPLE|x{8}|X{8}|0{12}|(?:AKIA|ASIA).{0,12}AAAA")
"""A match with this in it is a manual's example, or a chance run in encoded data."""
