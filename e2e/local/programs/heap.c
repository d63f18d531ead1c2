// Fills its heap with small blocks, and says whose allocator gave them. After a line of input it frees all but
// a few, so that the allocator keeps the pages. After another it checks those that it kept.
#include <dlfcn.h>
#include <string.h>

#include "driver.h"

#define BLOCK 20000
#define BLOCKS 16000
#define KEEP_EVERY 1000

static char *blocks[BLOCKS];

static char *allocate(int at) {
    void *block = NULL;
    switch (at % 5) {
        case 0: return malloc(BLOCK);
        case 1: return calloc(1, BLOCK);
        case 2: return aligned_alloc(32, BLOCK);
        case 3: return realloc(malloc(10), BLOCK);
        default: return posix_memalign(&block, 64, BLOCK) == 0 ? block : NULL;
    }
}

// Which allocator has handed out at least the blocks, by its own count.
static const char *owner(void) {
    int (*jemalloc)(const char *, void *, size_t *, void *, size_t) = dlsym(RTLD_DEFAULT, "mallctl");
    int (*tcmalloc)(const char *, size_t *) = dlsym(RTLD_DEFAULT, "MallocExtension_GetNumericProperty");
    size_t bytes = 0, length = sizeof bytes;
    if (jemalloc) jemalloc("thread.allocated", &bytes, &length, NULL, 0);
    if (tcmalloc) tcmalloc("generic.current_allocated_bytes", &bytes);
    return bytes < (size_t)BLOCK * BLOCKS ? "glibc" : jemalloc ? "jemalloc" : "tcmalloc";
}

int main(void) {
    setlinebuf(stdout);
#ifdef START_CUDA
    REQUIRE(cuInit(0) == 0);
#endif
    for (int at = 0; at < BLOCKS; at++) {
        REQUIRE(blocks[at] = allocate(at));
        memset(blocks[at], at / KEEP_EVERY, BLOCK);
    }
    puts(owner());
    getchar();
    for (int at = 0; at < BLOCKS; at++)
        if (at % KEEP_EVERY != KEEP_EVERY - 1) free(blocks[at]);
    puts("freed");
    getchar();
    for (int at = KEEP_EVERY - 1; at < BLOCKS; at += KEEP_EVERY)
        for (int byte = 0; byte < BLOCK; byte++) REQUIRE(blocks[at][byte] == at / KEEP_EVERY);
}
