// An HTTPS client with the headers of an API's SDK. Every handshake is a full one of TLS 1.3, and is verified against
// the CA in $SSL_CERT_FILE alone. Every response must be a 200 with a Content-Length.
//
// The work "posts" sends the file $POST_BODY to $POST_PATH as $POST_TYPE. A run of twelve # in it becomes a new number
// each time.

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "load.h"

static const char REQUEST[] =
    "%s %s HTTP/1.1\r\n"
    "Host: %s:%d\r\n"
    "Accept: application/json\r\n"
    "Accept-Encoding: gzip, deflate\r\n"
    "Connection: keep-alive\r\n"
    "User-Agent: ExampleSDK/Python 1.54.3\r\n"
    "Authorization: %s\r\n"
    "X-Api-Version: 2024-10-01\r\n"
    "X-Client-Platform: Linux; x64; CPython 3.13.0\r\n"
    "X-Retry-Count: 0\r\n"
    "X-Request-Id: 6f1c2a9e-7b3d-4c58-9e04-%012lx\r\n"
    "%s\r\n";

static struct client {
    SSL *tls;
    const char *host;
    char head[4096];
    int head_size;
    long body_due;  // Negative until the head is whole.
} *clients[MOST_FDS];
static SSL_CTX *context;
static struct { char *path, *login, fields[256], *body, *serial; long size; } post;

static void prepare_post(void) {
    int file = check(open(getenv("POST_BODY"), O_RDONLY), "$POST_BODY");
    post.size = lseek(file, 0, SEEK_END);
    post.body = mmap(NULL, post.size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    post.serial = memmem(post.body, post.size, "############", 12);
    post.path = getenv("POST_PATH");
    post.login = getenv("POST_LOGIN");
    sprintf(post.fields, "Content-Type: %.100s\r\nContent-Length: %ld\r\n", getenv("POST_TYPE"), post.size);
}

// A small body goes in the head's record. A large one follows it, and the generator waits until that has been taken.
static int add_body(int fd, int size, long number) {
    char digits[24];
    sprintf(digits, "%012ld", number);
    if (post.serial) memcpy(post.serial, digits, 12);
    if (post.size < 8192) return memcpy(buffer + size, post.body, post.size), size + post.size;
    fcntl(fd, F_SETFL, 0);
    if (SSL_write(clients[fd]->tls, buffer, size) <= 0 || SSL_write(clients[fd]->tls, post.body, post.size) <= 0)
        fail("a body could not be sent");
    fcntl(fd, F_SETFL, O_NONBLOCK);
    return 0;
}

static void prepare(void) {
    if (work == POSTS) prepare_post();
    context = SSL_CTX_new(TLS_client_method());
    SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
    SSL_CTX_set1_groups_list(context, "X25519");  // What most clients choose, and the same with every proxy.
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    SSL_CTX_set_alpn_protos(context, (const unsigned char *)"\x08http/1.1", 9);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, 1 << 16);
    if (!SSL_CTX_load_verify_file(context, getenv("SSL_CERT_FILE"))) fail("cannot load $SSL_CERT_FILE");
}

// Return whether a call of OpenSSL did its work. If it did not, it must be waiting for more to arrive.
static bool succeeded(SSL *tls, int result) {
    if (result > 0 || SSL_get_error(tls, result) == SSL_ERROR_WANT_READ) return result > 0;
    ERR_print_errors_fp(stderr);
    fail("a TLS connection failed or was closed");
}

static void request(int fd) {
    static long sent;
    struct client *client = clients[fd];
    char target[64] = "/v1/files/large";
    // A path that never repeats keeps any cache of decisions out of the measurement.
    if (work != DOWNLOAD || !measuring) sprintf(target, "/v1/items/%ld?expand=owner&limit=20", sent);
    const char *method = post.path ? "POST" : "GET";
    int size = sprintf(buffer, REQUEST, method, post.path ?: target, client->host, origin_port,
                       post.login ?: "Bearer placeholder", sent++, post.fields);
    if (post.path) size = add_body(fd, size, sent);
    if (size && SSL_write(client->tls, buffer, size) != size) fail("a request could not be sent");
    client->head_size = 0;
    client->body_due = -1;
}

static void read_head(struct client *client) {
    char *head = client->head;
    int size = SSL_read(client->tls, head + client->head_size, sizeof client->head - 1 - client->head_size);
    if (!succeeded(client->tls, size)) return;
    head[client->head_size += size] = 0;
    char *end = strstr(head, "\r\n\r\n"), *length = strcasestr(head, "\r\nContent-Length:");
    if (!end) return;
    if (strncmp(head, "HTTP/1.1 200", 12) || !length) fail(head);
    client->body_due = atol(strchr(length, ':') + 1) - (head + client->head_size - (end + 4));
}

static void read_body(struct client *client) {
    int size = SSL_read(client->tls, buffer, BLOCK);
    if (!succeeded(client->tls, size)) return;
    if ((client->body_due -= size) < 0) fail("a body was longer than its Content-Length");
    if (work == DOWNLOAD) count(size);
}

static void receive(int fd) {
    struct client *client = clients[fd];
    if (!SSL_is_init_finished(client->tls)) {
        if (succeeded(client->tls, SSL_connect(client->tls))) request(fd);
        return;
    }
    do {
        (client->body_due < 0 ? read_head : read_body)(client);
        if (!client->body_due) return finished(fd);
    } while (!SSL_want_read(client->tls) && SSL_has_pending(client->tls));
}

static void greet(int fd, int host) {
    struct client *client = clients[fd] = malloc(sizeof *client);
    client->tls = SSL_new(context);
    client->host = hosts[host];
    SSL_set_fd(client->tls, fd);
    SSL_set_tlsext_host_name(client->tls, hosts[host]);
    SSL_set1_host(client->tls, hosts[host]);
    receive(fd);
}

static void release(int fd) {
    SSL_shutdown(clients[fd]->tls);
    SSL_free(clients[fd]->tls);
    free(clients[fd]);
    hang_up(fd);
}

const struct traffic https_traffic = {prepare, greet, receive, request, release};
