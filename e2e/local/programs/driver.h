// The few declarations of the CUDA driver that the programs need, so that they build with no toolkit.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define MIB ((size_t)1 << 20)
#define OUT_OF_MEMORY 2

// Ends the program unless the condition holds.
#define REQUIRE(condition)                                                        \
    do {                                                                          \
        if (!(condition)) {                                                       \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
            exit(1);                                                              \
        }                                                                         \
    } while (0)

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize(void);
int cuMemAlloc_v2(uint64_t *address, size_t size);
int cuMemFree_v2(uint64_t address);
int cuMemAllocAsync(uint64_t *address, size_t size, void *stream);
int cuMemFreeAsync(uint64_t address, void *stream);
int cuMemCreate(uint64_t *handle, size_t size, const uint64_t *properties, uint64_t flags);
int cuMemRelease(uint64_t handle);
int cuMemsetD32_v2(uint64_t address, unsigned word, size_t count);
int cuMemcpyDtoH_v2(void *to, uint64_t address, size_t size);
