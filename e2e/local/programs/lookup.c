// Fills the card through functions that it looks up, by the route that ROUTE names. It builds as a
// program or as a library.
//
//   handle | default | next        dlsym
//   v1 | v2, with FLAGS            cuGetProcAddress; with flags it allocates from the stream's pool
//   nested                         a cuGetProcAddress that was itself looked up so, as the CUDA runtime does
#include <dlfcn.h>
#include <string.h>

#include "fill.h"

typedef int (*get_address)(const char *name, void **address, int version, uint64_t flags, int *status);

static void *ask(get_address get, const char *name) {
    void *address;
    REQUIRE(get(name, &address, 12000, getenv("FLAGS") ? atoi(getenv("FLAGS")) : 0, NULL) == 0);
    return address;
}

#ifdef IN_CONSTRUCTOR
__attribute__((constructor))
#endif
int fill_card(void) {
    const char *route = getenv("ROUTE");
    int by_handle = !strcmp(route, "handle"), next = !strcmp(route, "next");
    int global = next || !strcmp(route, "default");
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | (global ? RTLD_GLOBAL : RTLD_LOCAL));
    REQUIRE(driver);
    if (by_handle || global) {
        void *from = by_handle ? driver : next ? RTLD_NEXT : RTLD_DEFAULT;
        return fill((struct route){dlsym(from, "cuInit"), dlsym(from, "cuDevicePrimaryCtxRetain"),
                                   dlsym(from, "cuCtxSetCurrent"), dlsym(from, "cuMemAlloc_v2")});
    }
    get_address get = dlsym(driver, strcmp(route, "v1") ? "cuGetProcAddress_v2" : "cuGetProcAddress");
    if (!strcmp(route, "nested")) get = ask(get, "cuGetProcAddress");
    return fill((struct route){ask(get, "cuInit"), ask(get, "cuDevicePrimaryCtxRetain"),
                               ask(get, "cuCtxSetCurrent"),
                               ask(get, getenv("FLAGS") ? "cuMemAllocAsync" : "cuMemAlloc")});
}

int main(void) { return fill_card(); }
