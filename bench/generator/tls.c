// The client's TLS. Every handshake is a full one of TLS 1.3, and is verified against the CA in $SSL_CERT_FILE alone.

#include <openssl/err.h>
#include <string.h>

#include "load.h"

static SSL_CTX *context;

// A host's certificate need not be traced to the CA twice in a row. Every handshake still proves the key.
static int verify_once(X509_STORE_CTX *chain, void *unused) {
    static X509 *verified;
    X509 *leaf = X509_STORE_CTX_get0_cert(chain);
    if (verified && !X509_cmp(leaf, verified)) return 1;
    if (X509_verify_cert(chain) <= 0) return 0;
    X509_free(verified);
    return X509_up_ref(verified = leaf);
}

void prepare_tls(const char *protocol) {
    context = SSL_CTX_new(TLS_client_method());
    SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
    SSL_CTX_set1_groups_list(context, "X25519");  // What most clients choose, and the same with every proxy.
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    SSL_CTX_set_cert_verify_callback(context, verify_once, NULL);
    int size = sprintf(buffer, "%c%s", (int)strlen(protocol), protocol);
    SSL_CTX_set_alpn_protos(context, (const unsigned char *)buffer, size);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, 1 << 16);
    if (!SSL_CTX_load_verify_file(context, getenv("SSL_CERT_FILE"))) fail("cannot load $SSL_CERT_FILE");
}

SSL *new_tls(int fd, const char *host) {
    SSL *tls = SSL_new(context);
    SSL_set_fd(tls, fd);
    SSL_set_tlsext_host_name(tls, host);
    SSL_set1_host(tls, host);
    return tls;
}

// Return whether a call of OpenSSL did its work. If it did not, it must be waiting for more to arrive.
bool succeeded(SSL *tls, int result) {
    if (result > 0 || SSL_get_error(tls, result) == SSL_ERROR_WANT_READ) return result > 0;
    ERR_print_errors_fp(stderr);
    fail("a TLS connection failed or was closed");
}

// Return whether OpenSSL has read bytes from the socket that it has not yet given us. epoll cannot see those.
bool has_more(SSL *tls) { return tls && !SSL_want_read(tls) && SSL_has_pending(tls); }
