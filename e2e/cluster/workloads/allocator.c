// Allocates where an allocator that did more than allocate would hang or mislead its caller.
//
// Usage: allocator CASE. It prints `ok` if the case went as with glibc alone. Built with -DLIBRARY, it is
// the allocator.so beside the program, whose constructor runs under the loader's lock.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char went_through;

// Enough for the process to count as large.
static void *grow(void *unused) {
    for (int block = 0; block < 16; block++) {
        char *volatile bytes = malloc(20 << 20);
        memset(bytes, 1, 20 << 20);
    }
    return &went_through;
}

static void *align(void *unused) {
    void *first, *volatile second = aligned_alloc(64, 64);
    return second && posix_memalign(&first, 64, 64) == 0 ? &went_through : NULL;
}

static int on_a_thread(void *(*work)(void *)) {
    pthread_t thread;
    void *result;
    return !pthread_create(&thread, NULL, work, NULL) && !pthread_join(thread, &result) && result == &went_through;
}

#ifdef LIBRARY

__attribute__((constructor)) static void construct(void) {
    if (!on_a_thread(align) || !grow(NULL)) exit(1);
}

#else

static void *grow_while_cancelled(void *unused) {
    pthread_cancel(pthread_self());
    return grow(NULL);
}

static int passes(const char *name) {
    if (!strcmp(name, "constructor")) return dlopen("$ORIGIN/allocator.so", RTLD_NOW) != NULL;
    if (!strcmp(name, "cancellation")) return on_a_thread(grow_while_cancelled);
    if (!strcmp(name, "dlerror")) return !dlopen("absent.so", RTLD_NOW) && align(NULL) && grow(NULL) && dlerror();
    return 0;
}

int main(int count, char **arguments) {
    alarm(30);
    puts(count == 2 && passes(arguments[1]) ? "ok" : "failed");
}

#endif
