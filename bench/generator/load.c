// The load generator: one thread and one epoll set, so that it fits on the core that the proxy leaves.
//
//   load WORK PROXY_PORT ORIGIN_PORT CLIENTS SECONDS HOST...
//
// It opens the connections that the work keeps, prints "ready" and waits for a line. Then it works for SECONDS, lets
// the operations under way finish, prints the result as JSON, and waits for the end of its input. So whoever runs it
// can read a proxy's CPU time and memory while the proxy is at rest. Any failure ends it with a message.
// With a PROXY_PORT of 0 it goes straight to the origin.

#include <errno.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

#include "load.h"

enum { PATIENCE_MS = 30000 };
static const char *const WORKS[] = {
    "tunnels", "bulk", "trips", "connections", "download", "requests", "headers", "http2", "plain", "streams", "posts",
};

enum work work;
bool measuring;
char **hosts, buffer[BLOCK];
int host_count, proxy_port, origin_port, under_way;
double deadline;

static const struct traffic *traffic;
static struct { void (*handler)(int fd); int host; } peers[MOST_FDS];
static int epoll_fd;
static long operations;
static double latest, longest_gap;

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

void fail(const char *why) {
    fprintf(stderr, "load: %.400s\n", why);
    exit(1);
}

int check(int result, const char *what) {
    if (result < 0) perror(what), exit(1);
    return result;
}

static int new_socket(void) {
    int fd = check(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket");
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return fd;
}

static struct sockaddr_in loopback(int port) {
    return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

void watch(int fd, int events, void (*handler)(int fd)) {
    if (fd >= MOST_FDS) fail("too many connections");
    int operation = peers[fd].handler ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    check(epoll_ctl(epoll_fd, operation, fd, &(struct epoll_event){.events = events, .data.fd = fd}), "epoll_ctl");
    peers[fd].handler = handler;
}

void listen_on(int port, void (*handler)(int listener)) {
    int fd = new_socket();
    struct sockaddr_in at = loopback(port);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    check(bind(fd, (struct sockaddr *)&at, sizeof at), "bind");
    check(listen(fd, 4096), "listen");
    watch(fd, EPOLLIN, handler);
}

void hang_up(int fd) {
    peers[fd].handler = NULL;
    close(fd);
}

void say(int fd, const void *data, int size) {
    if (check(send(fd, data, size, 0), "send") != size) fail("a message was cut short");
}

void count(long amount) {
    if (!measuring) return;
    double time = now();
    if (time - latest > longest_gap) longest_gap = time - latest;
    latest = time;
    operations += amount;
}

static bool keeps_connections(void) { return work != TUNNELS && work != CONNECTIONS; }

static bool counts_bytes(void) { return work == BULK || work == DOWNLOAD; }

static void greet(int fd) {
    peers[fd].handler = traffic->receive;
    traffic->greet(fd, peers[fd].host);
}

static void read_connect_answer(int fd) {
    int size = check(recv(fd, buffer, BLOCK - 1, 0), "CONNECT");
    buffer[size] = 0;
    if (size < 16 || memcmp(buffer + 9, "200", 3)) fail(size ? buffer : "the proxy did not answer CONNECT");
    greet(fd);
}

static int start_client(void) {
    static long started;
    int fd = new_socket();
    struct sockaddr_in to = loopback(proxy_port ? proxy_port : origin_port);
    // On loopback the handshake is over when connect returns.
    if (connect(fd, (struct sockaddr *)&to, sizeof to) && errno != EINPROGRESS) check(-1, "connect");
    watch(fd, EPOLLIN, read_connect_answer);
    peers[fd].host = started++ % host_count;
    if (proxy_port && work != PLAIN) {
        const char *head = "CONNECT %1$s:%2$d HTTP/1.1\r\nHost: %1$s:%2$d\r\nUser-Agent: curl/7.88.1\r\n"
                           "Proxy-Connection: Keep-Alive\r\n\r\n";
        say(fd, buffer, sprintf(buffer, head, hosts[peers[fd].host], origin_port));
    } else {
        greet(fd);
    }
    return fd;
}

// A client has its whole answer. It begins its next operation, unless the time is up.
void finished(int fd) {
    count(!counts_bytes());
    if (!keeps_connections()) traffic->release(fd);
    if (latest >= deadline) under_way--;
    else if (keeps_connections()) traffic->request(fd);
    else start_client();
}

static void run_until_finished(void) {
    while (under_way && !(measuring && counts_bytes() && latest >= deadline)) {
        struct epoll_event events[256];
        int ready = check(epoll_wait(epoll_fd, events, 256, PATIENCE_MS), "epoll_wait");
        if (!ready) fail("nothing has arrived for 30 seconds");
        for (int at = 0; at < ready; at++) peers[events[at].data.fd].handler(events[at].data.fd);
    }
}

int main(int argc, char **argv) {
    if (argc < 7) fail("too few arguments: see the top of load.c");
    while (strcmp(argv[1], WORKS[work]))
        if (++work > POSTS) fail("no such work");
    proxy_port = atoi(argv[2]);
    origin_port = atoi(argv[3]);
    int clients = atoi(argv[4]), *kept = calloc(clients, sizeof(int));
    hosts = argv + 6;
    host_count = argc - 6;
    signal(SIGPIPE, SIG_IGN);
    setlinebuf(stdout);
    epoll_fd = check(epoll_create1(0), "epoll_create1");
    if (work < CONNECTIONS) traffic = &tunnel_traffic;
    else if (work == HTTP2) traffic = &http2_traffic;
    else if (work == STREAMS) traffic = &stream_traffic;
    else traffic = &http1_traffic;
    traffic->prepare();

    for (int client = 0; client < clients && keeps_connections(); client++) {
        if (client % traffic->clients_per_connection) {
            kept[client] = kept[client - 1];
            continue;
        }
        under_way = 1;
        kept[client] = start_client();
        run_until_finished();
    }
    puts("ready");
    if (getchar() == EOF) return 0;

    double start = latest = now();
    deadline = start + atof(argv[5]);
    measuring = true;
    under_way = clients;
    for (int client = 0; client < clients; client++) {
        if (keeps_connections()) traffic->request(kept[client]);
        else start_client();
    }
    run_until_finished();
    printf("{\"operations\": %ld, \"seconds\": %f, \"longest_gap\": %f", operations, latest - start, longest_gap);
    if (work == STREAMS) print_delays();
    puts("}");
    // A stream would go on filling buffers, at the proxy's cost, so it is cut at once.
    if (!counts_bytes()) getchar();
}
