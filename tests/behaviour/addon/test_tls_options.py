"""Stock mitmdump's TLS options still apply, though the standard library does the TLS."""

import ssl
import subprocess

import pytest
import trustme

from tests.lab import wire
from tests.lab.needs import need_programs
from tests.lab.origins import CA, server_context
from tests.lab.process import rule

HOST, OTHER = "allowed.test", "other.test"
AES128, AES256 = "ECDHE-RSA-AES128-GCM-SHA256", "ECDHE-ECDSA-AES256-GCM-SHA384"


@pytest.fixture
def with_options(prepare):
    def with_options(origin, origin_ca=True, **options):
        allow = [rule(host, origin.port, inspect=True) for host in (HOST, OTHER)]
        proxy = prepare(allow, flavour="mitmdump", arguments=[f"--set={key}={value}" for key, value in options.items()])
        if not origin_ca:
            del proxy.settings["origin_ca"]
        return proxy

    return with_options


def status(proxy, origin, host=HOST):
    with proxy.tls(host, origin.port, inspected=True) as sock:
        return wire.ask(sock, wire.request("/", host)).status


def handshake(proxy, origin, context, host=HOST):
    with proxy.tunnel(host, origin.port) as plain, context.wrap_socket(plain, server_hostname=host) as sock:
        return sock.version(), sock.cipher()[0]


def trusting(ca):
    ca.configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return context


def describe_tls(sock):
    wire.read_head(sock)
    text = f"{sock.version()} {sock.cipher()[0]}".encode()
    sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(text), text))


def test_versions_and_ciphers_apply_to_each_side(with_options, tcp):
    origin = tcp(describe_tls, tls=server_context(HOST))
    versions = {"tls_version_client_max": "TLS1_2", "tls_version_server_max": "TLS1_2"}
    proxy = with_options(origin, ciphers_client=AES128, ciphers_server=AES256, **versions).start()
    with proxy.tls(HOST, origin.port, inspected=True) as sock:
        assert (sock.version(), sock.cipher()[0]) == ("TLSv1.2", AES128)
        assert wire.ask(sock, wire.request("/", HOST)).body.decode() == f"TLSv1.2 {AES256}"


def test_a_minimum_version_keeps_older_peers_out(with_options, web):
    (old := server_context(HOST)).maximum_version = ssl.TLSVersion.TLSv1_2
    origin = web(tls=old)
    proxy = with_options(origin, tls_version_client_min="TLS1_3", tls_version_server_min="TLS1_3").start()
    assert (status(proxy, origin), origin.requests) == (502, [])
    (client := ssl.create_default_context(cafile=proxy.ca)).maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
        handshake(proxy, origin, client)


def test_a_curve_is_the_only_one_that_is_agreed_to(with_options, web):
    (other_curve := server_context(HOST)).set_ecdh_curve("prime256v1")
    origin = web(tls=other_curve)
    proxy = with_options(origin, tls_ecdh_curve_client="secp256r1", tls_ecdh_curve_server="secp384r1").start()
    assert (status(proxy, origin), origin.requests) == (502, [])
    (client := ssl.create_default_context(cafile=proxy.ca)).set_ecdh_curve("secp384r1")
    with pytest.raises(ssl.SSLError, match="HANDSHAKE_FAILURE"):
        handshake(proxy, origin, client)


@pytest.mark.parametrize(("given", "statuses"), [(f"certs/{HOST}.pem", [200, 200]), ("certs", [200, 502])])
def test_a_client_certificate_goes_to_all_origins_or_to_the_one_that_it_is_named_for(
    with_options, web, tmp_path, given, statuses
):
    (tmp_path / "certs").mkdir()
    CA.issue_cert("me.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / f"certs/{HOST}.pem")
    CA.configure_trust(demanding := server_context(HOST, OTHER))
    demanding.verify_mode = ssl.CERT_REQUIRED
    origin = web(tls=demanding)
    proxy = with_options(origin, client_certs=tmp_path / given).start()
    assert [status(proxy, origin, host) for host in (HOST, OTHER)] == statuses


@pytest.mark.parametrize("kind", ["ca", "confdir"])
def test_the_users_roots_are_trusted_and_no_others(with_options, web, tmp_path, kind):
    need_programs("openssl")
    (folder := tmp_path / "roots").mkdir()
    (ca := trustme.CA()).cert_pem.write_to_path(folder / "root.pem")
    subprocess.run(["openssl", "rehash", folder], check=True)
    contexts = {HOST: server_context(HOST, ca=ca), OTHER: server_context(OTHER)}
    contexts[HOST].sni_callback = lambda sock, name, _: setattr(sock, "context", contexts[name])
    origin = web(tls=contexts[HOST])
    option = {f"ssl_verify_upstream_trusted_{kind}": folder if kind == "confdir" else folder / "root.pem"}
    proxy = with_options(origin, origin_ca=False, **option).start()
    assert ([status(proxy, origin, host) for host in (HOST, OTHER)], len(origin.requests)) == ([200, 502], 1)


def test_the_users_own_certificate_and_ca_are_sent_with_their_chains(with_options, web, tmp_path):
    own_root, signing_root, origin = trustme.CA(), trustme.CA(), web(tls=server_context(HOST, OTHER))
    own_root.create_child_ca().issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    proxy, signer = with_options(origin, certs=f"{HOST}={tmp_path / 'own.pem'}"), signing_root.create_child_ca()
    (proxy.folder / "mitmproxy").mkdir()
    parts = (signer.private_key_pem, signer.cert_pem, signing_root.cert_pem)
    (proxy.folder / "mitmproxy/mitmproxy-ca.pem").write_bytes(b"".join(part.bytes() for part in parts))
    proxy.start()
    assert handshake(proxy, origin, trusting(own_root), HOST)[0] == "TLSv1.3"
    assert handshake(proxy, origin, trusting(signing_root), OTHER)[0] == "TLSv1.3"


def test_sslkeylogfile_gets_the_keys_of_both_sides(prepare, web, tmp_path):
    origin, keys = web(tls=server_context(HOST)), tmp_path / "new/keys"
    prelude = f"import os; os.environ['SSLKEYLOGFILE'] = {str(keys)!r}"
    proxy = prepare([rule(HOST, origin.port, inspect=True)], flavour="mitmdump", prelude=prelude).start()
    assert (status(proxy, origin), keys.read_text().count("CLIENT_TRAFFIC_SECRET_0")) == (200, 2)


def test_an_option_that_a_script_changes_applies_to_the_next_connection(with_options, web, tmp_path):
    source = "from mitmproxy import ctx\ndef request(flow): ctx.options.tls_version_client_max = 'TLS1_2'"
    (tmp_path / "other.py").write_text(source)
    origin = web(tls=server_context(HOST))
    (proxy := with_options(origin)).arguments += ["-s", tmp_path / "other.py"]
    client = ssl.create_default_context(cafile=proxy.start().ca)
    assert (handshake(proxy, origin, client)[0], status(proxy, origin)) == ("TLSv1.3", 200)
    assert handshake(proxy, origin, client)[0] == "TLSv1.2"
