"""The CA that signs for inspected hosts, and the roots that their real certificates are checked against.

Every deployment makes its own CA. No other key ever signs.
"""

import secrets
import ssl
from collections.abc import Iterable
from copy import copy
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

import certifi
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID
from msgspec import Struct

from egressgate.proxy.common.certificates import OPERATORS_ROOTS, split_bundle
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir, ensure_secret, write_public
from egressgate.proxy.http.tls import Leaf
from egressgate.proxy.policy.destination import parse_host

if TYPE_CHECKING:
    from mitmproxy.certs import CertStore

_LIFETIME = timedelta(days=3650)
_PEM = serialization.Encoding.PEM


class Authority(Struct, frozen=True):
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    def leaf_for(self, host: str) -> Leaf:
        from mitmproxy import certs  # A proxy that inspects nothing starts without it.

        return leaf_from(certs.CertStore(self.key, certs.Cert(self.certificate), None, b"", certs.DHParams(b"")), host)


def leaf_from(store: "CertStore", host: str) -> Leaf:
    """Work on a copy of the store, which would keep the certificate and never notice that it has expired."""
    store, address = copy(store), parse_host(host)
    store.certs, store.expire_queue = dict(store.certs), []
    entry = store.get_cert(host, [x509.DNSName(host) if isinstance(address, str) else x509.IPAddress(address)])
    # A root is no part of a chain. Several certificates are a chain from a CA that is not a root, or a user's own.
    chain = [entry.cert, *(each for each in entry.chain_certs if len(entry.chain_certs) > 1 and each != entry.cert)]
    key = entry.privatekey.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Leaf(b"".join(each.to_pem() for each in chain), key)


def ensure_authority(state: StateDir, given: Path | None = None) -> Authority:
    """The key and its certificate share one file, so they appear together. `ca.pem` is the copy for clients."""
    if given and not given.exists():
        raise SetupError(f"There is no --ca-key-file {given}. Make one with: (umask 077; egressgate new-ca > {given})")
    pem = ensure_secret(path := given or state.ca_key, make_authority)
    how = "Make another with `egressgate new-ca`" if given else "Delete it to have a new one made"
    fix = f"{how}, and give clients the new {state.ca_certificate.name}."
    try:
        key, certificate = serialization.load_pem_private_key(pem, None), x509.load_pem_x509_certificate(pem)
    except (ValueError, TypeError):
        raise SetupError(f"{path} does not hold a key and its certificate. {fix}") from None
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
        raise SetupError(f"{path} is not a CA that egressgate made. {fix}")
    if certificate.not_valid_after_utc < datetime.now(UTC):
        raise SetupError(f"The CA in {path} has expired. {fix}")
    write_public(state.ca_certificate, certificate.public_bytes(_PEM))
    return Authority(key, certificate)


def write_origin_roots(state: StateDir, extra: Iterable[Path]) -> Path:
    """certifi's roots and the operator's own, as one file."""
    bundle = Path(certifi.where()).read_bytes()
    for path in extra:
        try:
            roots = "".join(map(ssl.DER_cert_to_PEM_cert, split_bundle(path.read_bytes())))
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=roots)
        except (ValueError, ssl.SSLError):
            raise SetupError(
                f"--origin-ca {path} holds no certificate, or a damaged one. It must be in PEM form."
            ) from None
        except OSError as error:
            raise SetupError(f"Cannot read --origin-ca {path}: {error.strerror}.") from None
        bundle += (OPERATORS_ROOTS + roots).encode()
    write_public(state.origin_roots, bundle)
    return state.origin_roots


def write_bundle(state: StateDir, signer: bytes) -> str:
    """What a sandbox must trust: our CA for inspected hosts, and the origins' roots for tunnelled ones."""
    bundle = signer + state.origin_roots.read_bytes()
    write_public(state.ca_bundle, bundle)
    return bundle.decode()


def make_authority() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"egressgate CA {secrets.token_hex(4)}")])
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=True,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    plain = serialization.NoEncryption()
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, plain) + certificate.public_bytes(_PEM)
