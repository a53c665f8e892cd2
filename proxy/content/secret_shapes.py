"""What well-known keys look like, and whose they are. `secret_scan.py` looks for these shapes."""

import re
from collections.abc import Iterator

from msgspec import Struct

from egressgate.proxy.policy.terms import SecretKind as Kind

CUT = b"\0cut\0"
"""This goes where a text was cut. A key just after it cannot be judged, so the cutter must have seen that one whole."""
_AFTER_A_CUT, _LONGEST_LEAD = len(CUT) + 32, 64


class Shape(Struct, frozen=True):
    """What keys look like: the prefixes and lengths that their vendors give them.

    A shape's pattern takes as little of a key as is enough to know it, since the rest may not have arrived yet. Its
    `rest` takes the remainder, so that all of it can be overwritten.
    """

    kind: Kind
    anchors: tuple[bytes, ...]
    """Every key has one of these, at or near its start."""
    lead: re.Pattern[bytes]
    """What must come before the anchor."""
    pattern: re.Pattern[bytes]
    """It takes an anchor, and its one group has what follows."""
    rest: re.Pattern[bytes]
    is_labelled: bool
    """Whether the anchor is the name of a setting, and so no part of the key."""

    def keys_in(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Yield where each key begins, and how far it takes to know it."""
        for match in self.pattern.finditer(text, _AFTER_A_CUT if text.startswith(CUT) else 0):
            if lead := self.lead.search(text, max(match.start() - _LONGEST_LEAD, 0), match.start()):
                start, end = match.start(1) if self.is_labelled else lead.start(), match.end(1)
                if self.kind is Kind.PRIVATE_KEY or not _PLACEHOLDER.search(text, start, end):
                    yield start, end


_ALNUM, _URL_SAFE, _BASE64 = "[A-Za-z0-9]", r"[\w-]", "[A-Za-z0-9+/]"
_MORE_ALNUM, _MORE_BASE64, _MORE_DOTTED = f"{_ALNUM}*+", f"{_BASE64}*+={{0,2}}", rf"(?:\.?{_URL_SAFE}++)*+"
_NOT_WORDS = "(?=[a-z_-]{0,39}[A-Z0-9])"

_BOUNDARY = rf"(?<!{_ALNUM}{{2}})(?<!{_URL_SAFE}{{24}})"
"""A key begins neither inside a word nor deep in encoded data. One letter may be a length, as in protobuf."""

_LINE_NUMBER = r"\d{1,6}(?:[\t:|-]|\xe2\x86\x92)"
_PATH = r"[\w./-]{1,100}"
_FILE_NAME = rf"(?<=\n)(?:{_PATH}-\d{{1,6}}-|{_PATH}:|{_PATH}-(?={_BASE64}{{16}}))"
_KEY_HEADER = r"(?:Proc-Type|DEK-Info|Version|Comment):[ +][^\n]{0,100}\n"
_GAP = rf"(?:[\s\"'+,#*>|\\-]|//|{_KEY_HEADER}|{_FILE_NAME}|{_LINE_NUMBER}){{0,200}}+"
"""What lies between the lines of a private key in source code, a diff, a numbered listing or the output of grep."""
_TO_THE_FOOTER = r"(?:[^-]++|-(?!----))*+-++END[ +A-Z0-9]{0,40}-{0,5}"
_TO_THE_LAST_LINE = rf"{_MORE_BASE64}(?:{_GAP}{_BASE64}{{16}}{_MORE_BASE64})*+(?:\s*+{_BASE64}++=*+(?=\s*+\Z))?"
NEXT_LINE = rf"\r?\n[ \t]*+(?:{_LINE_NUMBER})?".encode()
"""What lies between the lines of wrapped base64 or hex."""


def _shape(
    kind: Kind, anchors: str, after: str, rest: str = f"{_URL_SAFE}*+", *, before: str = _BOUNDARY, sign: str = ""
) -> Shape:
    """`sign` stands between a setting's name and its value."""
    pattern = f"(?:{'|'.join(map(re.escape, anchors.split()))})(?={sign}({after}))"
    lead, whole, more = (re.compile(each.encode()) for each in (rf"{before}\Z", pattern, rest))
    return Shape(kind, tuple(anchors.encode().split()), lead, whole, more, is_labelled=bool(sign))


_ASSIGNMENT = r"[\"']?[ \t+]{0,20}[=:](?:[ \t]{1,20}|\+??)[\"']?"
_AWS_SECRET = rf"(?![0-9a-f]{{40}}){_BASE64}{{40}}"
_NOT_IN_A_LINK = "(?<![Aa]mz-[Cc]redential=)(?<![?&;]AWSAccessKeyId=)"
"""A presigned link names the key that signed it, and is made to be handed on."""
_GITLAB = "glpat- gldt- glrt- glrtr- glptt- gloas- glcbt- glft- glimt- glagent- glsoat- glffct-"

WELL_KNOWN = (
    # A header alone is no key, since programs that read keys have it too.
    _shape(
        Kind.PRIVATE_KEY,
        "KEY----- BLOCK-----",
        f"{_GAP}{_BASE64}{{48}}",
        f"{_TO_THE_FOOTER}|{_TO_THE_LAST_LINE}",
        before="-{0,5}BEGIN[ +A-Z0-9]{0,20}PRIVATE[ +](?:KEY[ +])?",
    ),
    _shape(Kind.AGE_KEY, "AGE-SECRET-KEY-", "(?:PQ-)?1[0-9A-Z]{58}", _MORE_ALNUM, before=""),
    _shape(Kind.ANTHROPIC_KEY, "sk-ant-", rf"[a-z]{{2,8}}\d\d-{_URL_SAFE}{{40}}"),
    _shape(Kind.AWS_ACCESS_KEY, "AKIA ASIA", "[A-Z0-9]{16}(?=[^A-Z0-9])", "", before=f"{_BOUNDARY}{_NOT_IN_A_LINK}"),
    _shape(
        Kind.AWS_ACCESS_KEY,
        "ECRET_ACCESS_KEY t_access_key tAccessKey",
        f"{_AWS_SECRET}(?=[^A-Za-z0-9+/])",
        "",
        before="",
        sign=_ASSIGNMENT,
    ),
    _shape(Kind.AZURE_STORAGE_KEY, "AccountKey", f"{_BASE64}{{86}}", _MORE_BASE64, before="", sign=_ASSIGNMENT),
    # A long-term key is base64 of USER-at-ACCOUNT:SECRET, and a short-term one is base64 of a presigned link.
    _shape(Kind.BEDROCK_KEY, "ABSK", f"{_BASE64}{{0,90}}?(?:LWF0L|1hdC|tYXQt){_BASE64}{{60}}", _MORE_BASE64),
    _shape(Kind.BEDROCK_KEY, "key-YmVkcm9jay5", f"{_BASE64}{{100}}", _MORE_BASE64, before="bedrock-api-"),
    _shape(Kind.DIGITALOCEAN_TOKEN, "dop_v1_ doo_v1_ dor_v1_", "[0-9a-f]{64}", _MORE_ALNUM),
    _shape(Kind.DOCKER_TOKEN, "dckr_pat_ dckr_oat_", f"{_URL_SAFE}{{27}}"),
    _shape(Kind.ENTRA_SECRET, "7Q~ 8Q~", r"[\w.~-]{31}", r"[\w.~-]{0,3}", before=rf"{_BOUNDARY}[\w.~-]{{3}}"),
    _shape(Kind.GITHUB_TOKEN, "ghp_ gho_ ghu_ ghs_ ghr_", f"{_ALNUM}{{36}}", _MORE_ALNUM),
    _shape(Kind.GITHUB_TOKEN, "ghs_", r"\d{1,12}_eyJ[\w.-]{60}", _MORE_DOTTED),
    _shape(Kind.GITHUB_TOKEN, "github_pat_", f"{_ALNUM}{{22}}_?{_ALNUM}{{40}}", _MORE_ALNUM),
    _shape(Kind.GITLAB_TOKEN, _GITLAB, f"(?=[a-z_-]{{0,19}}[A-Z0-9]){_URL_SAFE}{{20}}", _MORE_DOTTED),
    _shape(Kind.GOOGLE_API_KEY, "AIzaSy", f"{_URL_SAFE}{{33}}"),
    _shape(Kind.GOOGLE_API_KEY, "AQ.", f"(?={_URL_SAFE}{{0,49}}[a-z]){_NOT_WORDS}{_URL_SAFE}{{50}}"),
    _shape(Kind.GOOGLE_OAUTH, "GOCSPX-", f"{_URL_SAFE}{{28}}"),
    _shape(Kind.GOOGLE_OAUTH, "ya29.", r"[\w.-]{60}", _MORE_DOTTED),
    _shape(Kind.GROQ_KEY, "gsk_", f"{_ALNUM}{{52}}", _MORE_ALNUM),
    _shape(Kind.HUGGINGFACE_TOKEN, "hf_", f"{_ALNUM}{{34}}(?=[^A-Za-z0-9])", "", before=rf"(?<!\w){_BOUNDARY}"),
    _shape(Kind.NPM_TOKEN, "npm_", f"{_ALNUM}{{36}}", _MORE_ALNUM),
    _shape(Kind.OPENAI_KEY, "sk-proj- sk-svcacct- sk-admin-", f"{_NOT_WORDS}{_URL_SAFE}{{40}}"),
    _shape(Kind.OPENAI_KEY, "T3BlbkFJ", f"{_ALNUM}{{20}}", _MORE_ALNUM, before=f"sk-{_ALNUM}{{20}}"),
    _shape(Kind.OPENROUTER_KEY, "sk-or-v1-", "[0-9a-f]{64}", _MORE_ALNUM),
    _shape(Kind.PYPI_TOKEN, "pypi-AgE", f"{_URL_SAFE}{{60}}"),
    _shape(Kind.SENDGRID_KEY, "SG.", rf"{_URL_SAFE}{{22}}\.{_URL_SAFE}{{43}}"),
    _shape(Kind.SLACK_TOKEN, "xoxb- xoxp- xoxe- xapp-", r"\d[A-Za-z0-9-]{38}", before=rf"{_BOUNDARY}(?:xoxe\.)?"),
    _shape(
        Kind.SLACK_WEBHOOK,
        "slack.com/",
        rf"(?:services|workflows|triggers)/[TE][A-Z0-9]{{8,12}}/(?:[A-Z0-9]{{9,20}}/){{1,2}}{_ALNUM}{{24}}",
        _MORE_ALNUM,
        before=r"hooks\.",
    ),
    _shape(Kind.STRIPE_KEY, "sk_live_ rk_live_", f"{_ALNUM}{{24}}", _MORE_ALNUM),
    # `hvs.` could also be an object, with a method's name after it.
    _shape(Kind.VAULT_TOKEN, "hvs. hvb. hvr.", f"(?=[a-z_-]{{0,23}}[A-Z0-9]){_URL_SAFE}{{24}}", _MORE_DOTTED),
    _shape(Kind.XAI_KEY, "xai-", f"{_ALNUM}{{80}}", _MORE_ALNUM),
)
_PLACEHOLDER = re.compile(rb"EXAMPLE|x{8}|X{8}|0{12}|(?i:abcdefgh)|(?:AKIA|ASIA).{0,12}AAAA")
"""A match with this in it is a manual's example, a made-up key, or a chance run in encoded data."""
BESIDE_AN_AWS_KEY = re.compile(
    rf"(?<!{_BASE64})(?:{_AWS_SECRET}(?![A-Za-z0-9+/=])|(?![0-9a-f]{{100}}){_BASE64}{{100}}{_MORE_BASE64})".encode()
)
"""The secret half of an AWS key, and a session token. Only the key's id nearby tells them from other data."""

_VENDORS = {
    Kind.ANTHROPIC_KEY: ("anthropic.com", "claude.com", "claude.ai"),
    Kind.GITHUB_TOKEN: ("github.com", "githubcopilot.com"),
    Kind.GOOGLE_API_KEY: ("googleapis.com",),
    Kind.GOOGLE_OAUTH: ("googleapis.com",),
    Kind.GROQ_KEY: ("groq.com",),
    Kind.HUGGINGFACE_TOKEN: ("huggingface.co",),
    Kind.OPENAI_KEY: ("openai.com", "chatgpt.com"),
    Kind.OPENROUTER_KEY: ("openrouter.ai",),
    Kind.XAI_KEY: ("x.ai",),
}


def issued_by(host: str) -> set[Kind]:
    """Return the kinds of key with which an agent signs in to a model provider's host."""
    return {kind for kind, domains in _VENDORS.items() if any(f".{host}".endswith(f".{each}") for each in domains)}
