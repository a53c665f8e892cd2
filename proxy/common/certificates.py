"""Bundles of trusted roots, handled as bytes.

They are never given to `cryptography`, which warns of some public roots (their serial number is zero) and means to
reject them. Origins still use those roots, and TLS libraries still accept them.
"""

import base64
import re

OPERATORS_ROOTS = "# From --origin-ca\n"
"""In a bundle, the line that comes before the roots of each of the operator's own files."""

_BLOCK = re.compile(rb"-----BEGIN (?:X509 )?CERTIFICATE-----(.*?)-----END ", re.DOTALL)


def split_bundle(pem: bytes) -> list[bytes]:
    """Return each certificate in DER form. Anything else in the file, such as a private key, is left out."""
    return [base64.b64decode(block) for block in _BLOCK.findall(pem)]
