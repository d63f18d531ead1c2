// churn SEED: allocates, frees, rests, forks and execs at random, until the end of its input. It fails on any
// answer but success or out-of-memory, and if a block ever loses what was written to it.
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

#define BLOCKS 4

enum kind { NONE, PLAIN, POOLED, CREATED };

static struct block {
    enum kind kind;
    uint64_t address;
    unsigned word;
} blocks[BLOCKS];

static char *program;

// Any call can be refused, since it may have to wake the process.
#define GRANTED(call) granted(call, #call)

static int granted(int code, const char *call) {
    if (code != 0 && code != OUT_OF_MEMORY) {
        fprintf(stderr, "FAILED: %s returned %d\n", call, code);
        exit(1);
    }
    return code == 0;
}

static void take(struct block *block) {
    static const uint64_t on_card[4] = {1, 1};
    size_t size = 1 + random() % (random() % 2 ? 3 * MIB : 400 * MIB);
    enum kind kind = PLAIN + random() % 3;
    int code = kind == PLAIN    ? cuMemAlloc_v2(&block->address, size)
               : kind == POOLED ? cuMemAllocAsync(&block->address, size, NULL)
                                : cuMemCreate(&block->address, (size / (2 * MIB) + 1) * 2 * MIB, on_card, 0);
    if (!granted(code, "an allocation")) return;
    unsigned word = 1 + random();
    block->kind = kind;
    block->word = kind != CREATED && size >= 4 && GRANTED(cuMemsetD32_v2(block->address, word, 1)) ? word : 0;
}

static void give_back(struct block *block) {
    unsigned word;
    if (block->word && GRANTED(cuMemcpyDtoH_v2(&word, block->address, 4))) REQUIRE(word == block->word);
    int code = block->kind == PLAIN    ? cuMemFree_v2(block->address)
               : block->kind == POOLED ? cuMemFreeAsync(block->address, NULL)
                                       : cuMemRelease(block->address);
    if (granted(code, "a free")) block->kind = NONE;
}

static void start_afresh(void) {
    char seed[24];
    snprintf(seed, sizeof seed, "%ld", random());
    REQUIRE(execl(program, program, seed, NULL) == 0);
}

// The child either exits in full, or carries on in a new program while its parent only waits.
static void fork_a_child(void) {
    int status, carries_on = random() % 4 == 0;
    pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0 && carries_on) start_afresh();
    if (child == 0) exit(0);
    REQUIRE(waitpid(child, &status, 0) == child);
    REQUIRE(status == 0);
}

static int input_ends_within(int milliseconds) { return poll(&(struct pollfd){0, POLLIN}, 1, milliseconds) > 0; }

int main(int count, char **words) {
    void *context = NULL;
    program = words[0];
    srandom(atol(words[1]));
    REQUIRE(cuInit(0) == 0);
    while (!input_ends_within(random() % 40 == 0 ? 800 : random() % 5)) {
        struct block *block = &blocks[random() % BLOCKS];
        int dice = random() % 100;
        if (dice == 0) start_afresh();
        else if (dice < 3) fork_a_child();
        else if (!context) GRANTED(cuDevicePrimaryCtxRetain(&context, 0));
        else if (!GRANTED(cuCtxSetCurrent(context))) continue;
        else if (dice < 10) GRANTED(cuCtxSynchronize());
        else if (block->kind == NONE) take(block);
        else give_back(block);
    }
}
