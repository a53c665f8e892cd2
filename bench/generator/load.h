// What the generator's loop (load.c) shares with its two kinds of traffic (tunnel.c and https.c).

#include <netinet/in.h>
#include <stdbool.h>

enum { MOST_FDS = 1 << 16, BLOCK = 1 << 20 };
enum work { TUNNELS, BULK, TRIPS, CONNECTIONS, DOWNLOAD, REQUESTS, POSTS };

struct traffic {
    void (*prepare)(void);
    void (*greet)(int fd, int host);  // The connection now leads to the origin.
    void (*receive)(int fd);
    void (*request)(int fd);  // Begin another operation on a connection that is kept.
    void (*release)(int fd);
};

extern const struct traffic tunnel_traffic, https_traffic;
extern enum work work;
extern bool measuring;
extern char **hosts, buffer[BLOCK];
extern int host_count, origin_port;

_Noreturn void fail(const char *why);
int check(int result, const char *what);
int new_socket(void);
struct sockaddr_in loopback(int port);
void watch(int fd, int events, void (*handler)(int fd));
void hang_up(int fd);
void say(int fd, const void *data, int size);
void count(long amount);
void finished(int fd);
