// Both ends of a tunnel. The client sends a real ClientHello and the origin answers with 1 KiB. After that a proxy only
// copies bytes, so neither end encrypts: that would make the generator slower than the proxies that it measures.

#include <errno.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "load.h"

enum { REPLY = 1024, MESSAGE = 64 };

static struct { char bytes[4096]; } *hellos;
static long due[MOST_FDS];
static int hello_size, block_fd;

static void stream(int fd) {
    if (sendfile(fd, block_fd, &(off_t){0}, BLOCK) < 0 && errno != EAGAIN) hang_up(fd);
}

static void answer(int fd) {
    long size = recv(fd, buffer, BLOCK, 0);
    if (size < 0 && errno == EAGAIN) return;
    if (size <= 0) {
        hang_up(fd);
    } else if (due[fd] > 0) {
        if ((due[fd] -= size) <= 0) say(fd, buffer, REPLY);
    } else if (work == BULK) {
        watch(fd, EPOLLOUT, stream);
    } else {
        say(fd, buffer, size);
    }
}

static void accept_as_origin(int listener) {
    int fd = check(accept4(listener, NULL, NULL, SOCK_NONBLOCK), "accept");
    watch(fd, EPOLLIN, answer);
    due[fd] = hello_size;
}

static void make_hellos(void) {
    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    SSL_CTX_set1_groups_list(context, "X25519");
    hellos = calloc(host_count, sizeof *hellos);
    for (int host = 0; host < host_count; host++) {
        SSL *tls = SSL_new(context);
        SSL_set_bio(tls, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
        SSL_set_tlsext_host_name(tls, hosts[host]);
        SSL_connect(tls);
        int size = BIO_read(SSL_get_wbio(tls), hellos[host].bytes, sizeof *hellos);
        if (host && size != hello_size) fail("the hosts' names must be of one length");
        hello_size = size;
        SSL_free(tls);
    }
}

static void prepare(void) {
    make_hellos();
    block_fd = check(memfd_create("block", 0), "memfd_create");
    check(write(block_fd, buffer, BLOCK), "write");
    listen_on(origin_port, accept_as_origin);
}

static void greet(int fd, int host) {
    say(fd, hellos[host].bytes, hello_size);
    due[fd] = REPLY;
}

static void request(int fd) {
    say(fd, buffer, MESSAGE);
    due[fd] = MESSAGE;
}

static void receive(int fd) {
    long size = recv(fd, buffer, BLOCK, MSG_TRUNC);  // The kernel drops what is read, which saves a copy.
    if (size < 0 && errno == EAGAIN) return;
    if (size <= 0) fail("a tunnel was closed");
    if (work == BULK && measuring) count(size);
    else if ((due[fd] -= size) <= 0) finished(fd);
}

const struct traffic tunnel_traffic = {prepare, greet, receive, request, hang_up, .clients_per_connection = 1};
