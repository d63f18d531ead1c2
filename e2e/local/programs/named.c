// A library that is not the driver, with functions whose names could be mistaken for the driver's.
#include <dlfcn.h>

int plain(void) { return NUMBER; }
int curl_easy_init(void) { return NUMBER; }
int cublasCreate_v2(void) { return NUMBER; }
int cuSomethingOfMine(void) { return NUMBER; }
// This one is also the driver's.
int cuProfilerStart(void) { return NUMBER; }

void *next_after_me(const char *name) {
    // Were this a tail call, the lookup would start from the caller.
    void *volatile found = dlsym(RTLD_NEXT, name);
    return found;
}

void *find_in(void *handle, const char *name) {
    void *volatile found = dlsym(handle, name);
    return found;
}
