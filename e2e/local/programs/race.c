// Once told to, threads take and free blocks of which few fit. Prints how many were granted and refused.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "driver.h"

#define THREADS 4
#define ROUNDS 500

static atomic_int granted, refused;

static void *race(void *context) {
    REQUIRE(cuCtxSetCurrent(context) == 0);
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t address;
        int code = cuMemAlloc_v2(&address, 400 * MIB);
        REQUIRE(code == 0 || code == OUT_OF_MEMORY);
        atomic_fetch_add(code == 0 ? &granted : &refused, 1);
        sched_yield();
        REQUIRE(code != 0 || cuMemFree_v2(address) == 0);
    }
    return NULL;
}

int main(void) {
    void *context;
    pthread_t threads[THREADS];
    setlinebuf(stdout);
    REQUIRE(cuInit(0) == 0 && cuDevicePrimaryCtxRetain(&context, 0) == 0);
    puts("ready");
    getchar();
    for (int at = 0; at < THREADS; at++) REQUIRE(pthread_create(&threads[at], NULL, race, context) == 0);
    for (int at = 0; at < THREADS; at++) pthread_join(threads[at], NULL);
    printf("%d %d\n", granted, refused);
    getchar();
}
