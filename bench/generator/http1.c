// An HTTP/1.1 client with the headers of an API's SDK. It speaks TLS, except in the work "plain". Every response must
// be a 200 with a Content-Length, or with chunks in the work "streams".
//
// The works "posts" and "streams" send the file $POST_BODY to $POST_PATH as $POST_TYPE. A run of twelve # in it becomes
// a new number each time.

#include <fcntl.h>
#include <limits.h>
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
    "X-Request-Id: " REQUEST_ID "\r\n"
    "%s\r\n";

// Twenty of the headers that Claude Code sends through Anthropic's TypeScript SDK.
static const char LONG_REQUEST[] =
    "%s %s HTTP/1.1\r\n"
    "Host: %s:%d\r\n"
    "Accept: application/json\r\n"
    "Accept-Encoding: gzip, deflate, br, zstd\r\n"
    "Connection: keep-alive\r\n"
    "Content-Type: application/json\r\n"
    "User-Agent: claude-cli/2.1.358 (external, sdk-cli)\r\n"
    "Authorization: %s\r\n"
    "X-Claude-Code-Session-Id: " REQUEST_ID "\r\n"
    "X-Stainless-Arch: x64\r\n"
    "X-Stainless-Lang: js\r\n"
    "X-Stainless-OS: Linux\r\n"
    "X-Stainless-Package-Version: 0.128.0\r\n"
    "X-Stainless-Retry-Count: 0\r\n"
    "X-Stainless-Runtime: node\r\n"
    "X-Stainless-Runtime-Version: v26.12.1\r\n"
    "X-Stainless-Timeout: 600\r\n"
    "anthropic-beta: claude-code-20250219,interleaved-thinking-2025-05-14,context-management-2025-06-27,"
    "prompt-caching-scope-2026-01-05,per-turn-control-2026-07-01,mid-conversation-tool-changes-2026-07-01,"
    "thinking-token-count-2026-05-13,advanced-tool-use-2025-11-20,effort-2025-11-24,cache-diagnosis-2026-04-07\r\n"
    "anthropic-dangerous-direct-browser-access: true\r\n"
    "anthropic-version: 2023-06-01\r\n"
    "x-app: cli\r\n"
    "%s\r\n";

static struct client {
    SSL *tls;  // NULL in plain HTTP.
    const char *host;
    char head[4096];
    int head_size;
    long body_due;  // Negative until the head is whole.
} *clients[MOST_FDS];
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
    if (work == POSTS || work == STREAMS) prepare_post();
    if (work == STREAMS) prepare_events();
    prepare_tls("http/1.1");
}

static void request(int fd) {
    static long sent;
    struct client *client = clients[fd];
    char target[400] = "/v1/files/large";
    int start = work == PLAIN && proxy_port ? sprintf(target, "http://%.255s:%d", client->host, origin_port) : 0;
    if (work != DOWNLOAD || !measuring) sprintf(target + start, ITEM, sent);
    const char *method = post.path ? "POST" : "GET";
    int size = sprintf(buffer, work == HEADERS ? LONG_REQUEST : REQUEST, method, post.path ?: target, client->host,
                       origin_port, post.login ?: "Bearer placeholder", sent++, post.fields);
    if (post.path) size = add_body(fd, size, sent);
    if (!client->tls) say(fd, buffer, size);
    else if (size && SSL_write(client->tls, buffer, size) != size) fail("a request could not be sent");
    client->head_size = 0;
    client->body_due = -1;
}

// Return how many bytes were read, which is 0 if TLS waits for more.
static int read_some(int fd, char *into, int most) {
    SSL *tls = clients[fd]->tls;
    int size = tls ? SSL_read(tls, into, most) : recv(fd, into, most, 0);
    if (tls) return succeeded(tls, size) ? size : 0;
    if (size <= 0) fail("a connection failed or was closed");
    return size;
}

static void take_body(int fd, const char *data, int size) {
    if ((clients[fd]->body_due -= size) < 0) fail("a body was longer than its Content-Length");
    if (work == DOWNLOAD) count(size);
    if (work == STREAMS) read_events(fd, data, size);
}

static void read_head(int fd) {
    struct client *client = clients[fd];
    char *head = client->head;
    client->head_size += read_some(fd, head + client->head_size, sizeof client->head - 1 - client->head_size);
    head[client->head_size] = 0;
    char *end = strstr(head, "\r\n\r\n");
    if (!end) return;
    char *framing = strcasestr(head, work == STREAMS ? "\r\nTransfer-Encoding: chunked" : "\r\nContent-Length:");
    if (strncmp(head, "HTTP/1.1 200", 12) || !framing) fail(head);
    client->body_due = work == STREAMS ? LONG_MAX : atol(strchr(framing, ':') + 1);
    take_body(fd, end + 4, head + client->head_size - (end + 4));
}

static void receive(int fd) {
    struct client *client = clients[fd];
    if (client->tls && !SSL_is_init_finished(client->tls)) {
        if (succeeded(client->tls, SSL_connect(client->tls))) request(fd);
        return;
    }
    do {
        if (client->body_due < 0) read_head(fd);
        else take_body(fd, buffer, read_some(fd, buffer, BLOCK));
        if (!client->body_due) return finished(fd);
    } while (has_more(client->tls));
}

static void greet(int fd, int host) {
    struct client *client = clients[fd] = malloc(sizeof *client);
    client->host = hosts[host];
    client->tls = work == PLAIN ? NULL : new_tls(fd, hosts[host]);
    (client->tls ? receive : request)(fd);
}

static void release(int fd) {
    SSL_shutdown(clients[fd]->tls);
    SSL_free(clients[fd]->tls);
    free(clients[fd]);
    hang_up(fd);
}

const struct traffic http1_traffic = {prepare, greet, receive, request, release, .clients_per_connection = 1};
const struct traffic stream_traffic = {prepare, greet, receive, start_events, release, .clients_per_connection = 1};
