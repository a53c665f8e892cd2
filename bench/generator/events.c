// Both ends of a model's streamed answers, with nginx and the proxy between them.
//
// Every answer has begun before the clock starts. The model then gives each one an event every 20 ms, spread evenly,
// whether or not the last has arrived. An event's text is the time at which it was sent. All must arrive.

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "load.h"

enum { INTERVAL_NS = 20000000 };

static const char START[] =
    "HTTP/1.0 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n\r\n"
    "event: message_start\n"
    "data: {\"type\":\"message_start\",\"message\":{\"id\":\"msg_1\",\"type\":\"message\",\"role\":\"assistant\","
    "\"model\":\"small-1\",\"content\":[],\"usage\":{\"input_tokens\":300,\"output_tokens\":1}}}\n\n";
static const char DELTA[] =
    "event: content_block_delta\n"
    "data: {\"type\":\"content_block_delta\",\"index\":0,\"delta\":{\"type\":\"text_delta\",\"text\":\"@%ld\"}}\n\n";

static struct reader {
    long chunk_due, chunk_size, stamp;
    bool in_stamp;
    char last;
} readers[MOST_FDS];
static int answers[MOST_FDS], answer_count, timer;
static long sent, arrived;
static double *delays;

static void drain(int fd) {
    long size = recv(fd, buffer, BLOCK, 0);
    if (!size || (size < 0 && errno != EAGAIN)) fail("an answer was cut off");
}

static void accept_as_model(int listener) {
    int fd = answers[answer_count++] = check(accept4(listener, NULL, NULL, SOCK_NONBLOCK), "accept");
    watch(fd, EPOLLIN, drain);
    say(fd, START, sizeof START - 1);
}

static void stop_if_done(void) {
    if (timer < 0 && arrived == sent) under_way = 0;
}

static void tick(int fd) {
    uint64_t due;
    check(read(fd, &due, sizeof due), "the timer");
    delays = reallocarray(delays, sent + due, sizeof *delays);
    while (due--) say(answers[sent++ % answer_count], buffer, sprintf(buffer, DELTA, (long)(now() * 1e9)));
    if (now() < deadline) return;
    hang_up(timer);
    timer = -1;
    stop_if_done();
}

void prepare_events(void) { listen_on(atoi(getenv("MODEL_PORT")), accept_as_model); }

void start_events(int unused) {
    if (timer) return;
    struct timespec step = {.tv_nsec = INTERVAL_NS / answer_count};
    timer = check(timerfd_create(CLOCK_MONOTONIC, 0), "timerfd_create");
    check(timerfd_settime(timer, 0, &(struct itimerspec){step, step}, NULL), "timerfd_settime");
    watch(timer, EPOLLIN, tick);
}

static void read_event_byte(int fd, char byte) {
    struct reader *reader = &readers[fd];
    if (reader->in_stamp && isdigit(byte)) reader->stamp = reader->stamp * 10 + byte - '0';
    else reader->in_stamp = byte == '@';
    bool is_whole = byte == '\n' && reader->last == '\n';
    reader->last = byte;
    if (!is_whole) return;
    if (!measuring) return finished(fd);
    if (!reader->stamp || arrived == sent) fail("an event arrived that the model did not send");
    delays[arrived++] = now() - reader->stamp / 1e9;
    reader->stamp = 0;
    count(1);
    stop_if_done();
}

// Take a piece of a chunked body. A proxy may cut its chunks anywhere. The line that ends one reads as a size of 0.
void read_events(int fd, const char *data, int size) {
    struct reader *reader = &readers[fd];
    for (const char *byte = data; byte < data + size; byte++) {
        if (reader->chunk_due) {
            reader->chunk_due--;
            read_event_byte(fd, *byte);
        } else if (isxdigit(*byte)) {
            reader->chunk_size = reader->chunk_size * 16 + strtol((char[]){*byte, 0}, NULL, 16);
        } else if (*byte == '\n') {
            reader->chunk_due = reader->chunk_size;
            reader->chunk_size = 0;
        }
    }
}

static int ascending(const void *one, const void *other) {
    return (*(double *)one > *(double *)other) - (*(double *)one < *(double *)other);
}

void print_delays(void) {
    qsort(delays, arrived, sizeof *delays, ascending);
    printf(", \"median_delay\": %.9f, \"tail_delay\": %.9f", delays[arrived / 2], delays[arrived * 99 / 100]);
}
