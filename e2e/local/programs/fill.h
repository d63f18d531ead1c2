// Allocates until it is refused, through functions that the caller found by some route.
#pragma once

#include "driver.h"

struct route {
    int (*init)(unsigned);
    int (*retain)(void **, int);
    int (*set_current)(void *);
    // The stream is for cuMemAllocAsync. cuMemAlloc never looks at it.
    int (*allocate)(uint64_t *, size_t, void *);
};

static int fill(struct route route) {
    void *context;
    uint64_t address;
    int code, blocks = 0;
    REQUIRE(route.init && route.retain && route.set_current && route.allocate);
    REQUIRE(route.init(0) == 0 && route.retain(&context, 0) == 0 && route.set_current(context) == 0);
    while ((code = route.allocate(&address, 64 * MIB, NULL)) == 0) blocks++;
    printf("%d blocks, then refused with %d\n", blocks, code);
    return 0;
}
