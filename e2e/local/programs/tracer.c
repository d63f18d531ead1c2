// A tool's library that stands between a program and the driver, and counts allocations.
#include <dlfcn.h>

#include "driver.h"

static int calls;

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    int (*next)(uint64_t *, size_t) = dlsym(RTLD_NEXT, "cuMemAlloc_v2");
    REQUIRE(next);
    calls++;
    return next(address, size);
}

__attribute__((destructor)) static void report(void) {
    if (calls) printf("traced %d calls\n", calls);
}
