// What the generator's loop (load.c) shares with its kinds of traffic, and they with each other.

#include <netinet/in.h>
#include <openssl/ssl.h>
#include <stdbool.h>

// A path that never repeats keeps any cache of decisions out of the measurement.
#define ITEM "/v1/items/%ld?expand=owner&limit=20"
#define REQUEST_ID "6f1c2a9e-7b3d-4c58-9e04-%012lx"

enum { MOST_FDS = 1 << 16, BLOCK = 1 << 20 };
enum work { TUNNELS, BULK, TRIPS, CONNECTIONS, DOWNLOAD, REQUESTS, HEADERS, HTTP2, PLAIN, STREAMS, POSTS };

struct traffic {
    void (*prepare)(void);
    void (*greet)(int fd, int host);  // The connection now leads to the origin.
    void (*receive)(int fd);
    void (*request)(int fd);  // Begin another operation on a connection that is kept.
    void (*release)(int fd);
    int clients_per_connection;
};

extern const struct traffic tunnel_traffic, http1_traffic, http2_traffic, stream_traffic;
extern enum work work;
extern bool measuring;
extern char **hosts, buffer[BLOCK];
extern int host_count, proxy_port, origin_port, under_way;
extern double deadline;

_Noreturn void fail(const char *why);
int check(int result, const char *what);
double now(void);
void listen_on(int port, void (*handler)(int listener));
void watch(int fd, int events, void (*handler)(int fd));
void hang_up(int fd);
void say(int fd, const void *data, int size);
void count(long amount);
void finished(int fd);

// tls.c
void prepare_tls(const char *protocol);
SSL *new_tls(int fd, const char *host);
bool succeeded(SSL *tls, int result);
bool has_more(SSL *tls);

// events.c
void prepare_events(void);
void start_events(int fd);
void read_events(int fd, const char *data, int size);
void print_delays(void);
