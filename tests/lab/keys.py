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
        ("anthropic_key", "sk-ant-" + "api03-" + some(95)),
        ("aws_access_key", "AKIA" + some(16, upper)),
        ("azure_storage_key", "AccountKey=" + b64encode(chance.randbytes(64)).decode()),
        ("digitalocean_token", "dop_v1_" + some(64, "0123456789abcdef")),
        ("docker_token", "dckr_pat_" + some(27)),
        ("github_token", "ghp_" + some(36)),
        ("github_token", "ghs_" + "12345_eyJ" + some(200)),
        ("github_token", "github_pat_" + some(22) + "_" + some(59)),
        ("gitlab_token", "glpat-" + some(20)),
        ("google_api_key", "AIzaSy" + some(33)),
        ("google_oauth", "GOCSPX-" + some(28)),
        ("huggingface_token", "hf_" + some(34)),
        ("npm_token", "npm_" + some(36)),
        ("openai_key", "sk-proj-" + some(150)),
        ("openai_key", "sk-" + some(20) + "T3BlbkFJ" + some(20)),
        ("pypi_token", "pypi-AgE" + some(150)),
        ("sendgrid_key", "SG." + some(22) + "." + some(43)),
        ("slack_token", "xoxb-" + some(12, string.digits) + "-" + some(12, string.digits) + "-" + some(24)),
        ("stripe_key", "sk_live_" + some(24)),
        ("vault_token", "hvs." + some(95)),
    ]


def fake_key(kind):
    return next(key for its_kind, key in fake_keys() if its_kind == kind)
