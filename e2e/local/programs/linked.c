// Fills the card through symbols that it is linked to. It builds as a program or as a library.
#include "fill.h"

static int allocate(uint64_t *address, size_t size, void *stream) { return cuMemAlloc_v2(address, size); }

#ifdef IN_CONSTRUCTOR
__attribute__((constructor))
#endif
int fill_card(void) {
    return fill((struct route){cuInit, cuDevicePrimaryCtxRetain, cuCtxSetCurrent, allocate});
}

int main(void) { return fill_card(); }
