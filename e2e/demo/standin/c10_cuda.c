/* The stand-in's allocator calls the driver from a library of this name, as PyTorch's does. */
#include <stddef.h>

int cuMemAlloc_v2(unsigned long long *address, size_t bytes);

int allocate(unsigned long long *address, size_t bytes) {
    /* Not a tail call: the real allocator's frame is on the stack while the driver works. */
    volatile int result = cuMemAlloc_v2(address, bytes);
    return result;
}
