// An HTTP/2 client, which sends what the work "requests" sends. Four clients share each connection.

#include <nghttp2/nghttp2.h>
#include <string.h>

#include "load.h"

#define FIELD(name, value) {(uint8_t *)name, (uint8_t *)(value), sizeof name - 1, strlen(value)}

static struct connection {
    SSL *tls;
    nghttp2_session *session;
    char authority[300];
    int answered;
} *connections[MOST_FDS];
static nghttp2_session_callbacks *callbacks;

static int on_header(nghttp2_session *session, const nghttp2_frame *frame, const uint8_t *name, size_t name_size,
                     const uint8_t *value, size_t value_size, uint8_t flags, void *connection) {
    if (!strcmp((char *)name, ":status") && strcmp((char *)value, "200")) fail((char *)value);
    return 0;
}

static int on_close(nghttp2_session *session, int32_t stream, uint32_t error, void *connection) {
    if (error) fail(nghttp2_http2_strerror(error));
    ((struct connection *)connection)->answered++;
    return 0;
}

static void prepare(void) {
    prepare_tls("h2");
    nghttp2_session_callbacks_new(&callbacks);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_close);
}

static void flush(struct connection *connection) {
    const uint8_t *frame;
    long size = 0, more;
    while ((more = nghttp2_session_mem_send(connection->session, &frame)) > 0) {
        memcpy(buffer + size, frame, more);
        size += more;
    }
    if (more < 0 || (size && SSL_write(connection->tls, buffer, size) != size)) fail("a request could not be sent");
}

static void request(int fd) {
    static long sent;
    struct connection *connection = connections[fd];
    char target[64], id[40];
    sprintf(target, ITEM, sent);
    sprintf(id, REQUEST_ID, sent++);
    nghttp2_nv fields[] = {
        FIELD(":method", "GET"),
        FIELD(":scheme", "https"),
        FIELD(":authority", connection->authority),
        FIELD(":path", target),
        FIELD("accept", "application/json"),
        FIELD("accept-encoding", "gzip, deflate"),
        FIELD("user-agent", "ExampleSDK/Python 1.54.3"),
        FIELD("authorization", "Bearer placeholder"),
        FIELD("x-api-version", "2024-10-01"),
        FIELD("x-client-platform", "Linux; x64; CPython 3.13.0"),
        FIELD("x-retry-count", "0"),
        FIELD("x-request-id", id),
    };
    int stream = nghttp2_submit_request(connection->session, NULL, fields, sizeof fields / sizeof *fields, NULL, NULL);
    if (stream < 0) fail(nghttp2_strerror(stream));
    flush(connection);
}

static void receive(int fd) {
    struct connection *connection = connections[fd];
    if (!SSL_is_init_finished(connection->tls)) {
        if (succeeded(connection->tls, SSL_connect(connection->tls))) request(fd);
        return;
    }
    do {
        int size = SSL_read(connection->tls, buffer, BLOCK);
        if (!succeeded(connection->tls, size)) break;
        if ((size = nghttp2_session_mem_recv(connection->session, (uint8_t *)buffer, size)) < 0)
            fail(nghttp2_strerror(size));
    } while (has_more(connection->tls));
    for (; connection->answered; connection->answered--) finished(fd);
    flush(connection);
}

static void greet(int fd, int host) {
    struct connection *connection = connections[fd] = calloc(1, sizeof *connection);
    connection->tls = new_tls(fd, hosts[host]);
    sprintf(connection->authority, "%.255s:%d", hosts[host], origin_port);
    nghttp2_session_client_new(&connection->session, callbacks, connection);
    nghttp2_submit_settings(connection->session, 0, &(nghttp2_settings_entry){NGHTTP2_SETTINGS_ENABLE_PUSH, 0}, 1);
    nghttp2_session_set_local_window_size(connection->session, 0, 0, 1 << 24);  // As real clients widen it.
    receive(fd);
}

const struct traffic http2_traffic = {prepare, greet, receive, request, hang_up, .clients_per_connection = 4};
