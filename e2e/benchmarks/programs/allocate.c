// Times allocate + free. Usage: allocate LIVE_ALLOCATIONS THREADS. The commands are `small`, `page` and `large`.
#include <pthread.h>
#include <stdatomic.h>

#include "driver.h"

enum { MAX_THREADS = 64, SMALL = 4096, PAGE = 2 << 20, LARGE = 64 << 20, LIVE_SIZE = 512, PAIRS_A_BATCH = 16 };
static const double TURN_NS = 5e6;

static void *context;
static size_t size;
static pthread_barrier_t together;
static atomic_long pairs, busy_ns;

static void *churn(void *unused) {
    MUST(cuCtxSetCurrent(context));
    pthread_barrier_wait(&together);
    const double started = now_ns();
    double elapsed;
    long done = 0;
    do {
        for (int i = 0; i < PAIRS_A_BATCH; i++, done++) {
            uint64_t block;
            MUST(cuMemAlloc_v2(&block, size));
            MUST(cuMemFree_v2(block));
        }
    } while ((elapsed = now_ns() - started) < TURN_NS);
    pairs += done;
    busy_ns += (long)elapsed;
    return unused;
}

// The mean time of one pair, waits for other threads included.
static double take_turn(int count) {
    pthread_t threads[MAX_THREADS];
    pairs = busy_ns = 0;
    for (int i = 1; i < count; i++) MUST(pthread_create(&threads[i], NULL, churn, NULL));
    churn(NULL);
    for (int i = 1; i < count; i++) MUST(pthread_join(threads[i], NULL));
    return (double)busy_ns / pairs;
}

int main(int argc, char **argv) {
    const int threads = argc == 3 ? atoi(argv[2]) : 0;
    if (threads < 1 || threads > MAX_THREADS) {
        fprintf(stderr, "usage: allocate LIVE_ALLOCATIONS THREADS, with 1 to %d threads\n", MAX_THREADS);
        return 2;
    }
    context = open_context();
    uint64_t block;
    for (int live = atoi(argv[1]); live > 0; live--) MUST(cuMemAlloc_v2(&block, LIVE_SIZE));
    MUST(pthread_barrier_init(&together, NULL, threads));
    report_ready();
    for (const char *command; (command = next_command());) {
        size = strcmp(command, "page") == 0 ? PAGE : strcmp(command, "large") == 0 ? LARGE : SMALL;
        report_time(command, take_turn(threads));
    }
}
