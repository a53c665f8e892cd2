"""Fake keys, made when the tests run, so that no file holds one."""

import random
import string
import textwrap
from base64 import b64encode

_ALNUM = string.ascii_letters + string.digits


def fake_keys(seed=0):
    """Return some of each kind that a scan knows, as pairs of the kind and the key."""
    chance = random.Random(seed)

    def some(count, alphabet=_ALNUM):
        return "".join(chance.choices(alphabet, k=count))

    def pem(label, headers=""):
        data = "\n".join(textwrap.wrap(b64encode(chance.randbytes(300)).decode(), 64))
        return f"{'-' * 5}BEGIN {label}-----\n{headers}{data}\n{'-' * 5}END {label}-----\n"

    upper, private = string.ascii_uppercase + "234567", "PRIVATE" + " KEY"
    return [
        *(("private_key", pem(f"{kind}{private}")) for kind in ("", "RSA ", "OPENSSH ", "EC ")),
        ("private_key", pem(f"RSA {private}", "Proc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A1B\n\n")),
        ("private_key", pem(f"PGP {private} BLOCK", "\n")),
        ("age_key", "AGE-SECRET-KEY-1" + some(58, upper)),
        ("age_key", "AGE-SECRET-KEY-PQ-1" + some(58, upper)),
        ("anthropic_key", "sk-ant-" + "api03-" + some(95)),
        ("aws_access_key", "AKIA" + some(16, upper)),
        ("azure_storage_key", "AccountKey=" + b64encode(chance.randbytes(64)).decode()),
        (
            "bedrock_key",
            "ABSK" + b64encode(f"BedrockAPIKey-{some(4)}-at-{some(12, string.digits)}:{some(60)}".encode()).decode(),
        ),
        ("bedrock_key", "bedrock-api-key-" + b64encode(f"bedrock.aws.example/?{some(1500)}".encode()).decode()),
        ("digitalocean_token", "dop_v1_" + some(64, "0123456789abcdef")),
        ("docker_token", "dckr_pat_" + some(27)),
        ("entra_secret", some(3) + "8Q~" + some(20) + "~._-" + some(10)),
        ("github_token", "ghp_" + some(36)),
        ("github_token", "ghs_" + "12345_eyJ" + some(30) + "." + some(120) + "." + some(50)),
        ("github_token", "github_pat_" + some(22) + "_" + some(59)),
        ("gitlab_token", "glpat-" + some(20)),
        ("gitlab_token", "glpat-" + some(40) + ".01." + some(9).lower()),
        ("gitlab_token", "glcbt-" + "64_" + some(20)),
        ("google_api_key", "AIzaSy" + some(33)),
        ("google_api_key", "AQ." + "Ab8" + some(47)),
        ("google_oauth", "GOCSPX-" + some(28)),
        ("google_oauth", "ya29." + "c." + some(200)),
        ("groq_key", "gsk_" + some(52)),
        ("huggingface_token", "hf_" + some(34)),
        ("npm_token", "npm_" + some(36)),
        ("openai_key", "sk-proj-" + some(150)),
        ("openai_key", "sk-" + some(20) + "T3BlbkFJ" + some(20)),
        ("openrouter_key", "sk-or-v1-" + some(64, "0123456789abcdef")),
        ("pypi_token", "pypi-AgE" + some(150)),
        ("sendgrid_key", "SG." + some(22) + "." + some(43)),
        ("slack_token", "xoxb-" + some(12, string.digits) + "-" + some(12, string.digits) + "-" + some(24)),
        ("slack_token", "xoxe-" + "1-" + some(146)),
        ("slack_token", "xoxe." + "xoxp-" + "1-" + some(164)),
        ("slack_webhook", "hooks.slack.com/" + f"services/T{some(10, upper)}/B{some(10, upper)}/{some(24)}"),
        ("stripe_key", "sk_live_" + some(24)),
        ("vault_token", "hvs." + some(95)),
        ("vault_token", "hvs." + some(24)),
        ("xai_key", "xai-" + some(80)),
    ]


def fake_key(kind):
    return next(key for its_kind, key in fake_keys() if its_kind == kind)
