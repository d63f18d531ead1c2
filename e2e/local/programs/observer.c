// Prints what a program can see of its own process. With an argument it uses CUDA first.
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <sys/stat.h>

#include "driver.h"

// A value that nothing here would set.
#define UNTOUCHED EDOM

static int entries(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    for (struct dirent *entry; (entry = readdir(folder));) count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

// Runs a statement, and prints what it left in errno and dlerror.
#define OBSERVE(statement)                                                                   \
    do {                                                                                     \
        errno = UNTOUCHED;                                                                   \
        statement;                                                                           \
        int after = errno;                                                                   \
        printf("%s: errno %d, dlerror %s\n", #statement, after, dlerror() ? "set" : "clear"); \
    } while (0)

#define CALL(function, ...) ((__typeof__(&function))dlsym(driver, #function))(__VA_ARGS__)

static void use_cuda(void) {
    void *context, *driver = dlopen("libcuda.so.1", RTLD_NOW);
    uint64_t address;
    OBSERVE(REQUIRE(!dlsym(driver, "cuNoSuchFunction")));
    OBSERVE(REQUIRE(CALL(cuInit, 0) == 0));
    OBSERVE(REQUIRE(CALL(cuDevicePrimaryCtxRetain, &context, 0) == 0));
    OBSERVE(REQUIRE(CALL(cuCtxSetCurrent, context) == 0));
    OBSERVE(REQUIRE(CALL(cuMemAlloc_v2, &address, 64 * MIB) == 0));
    OBSERVE(REQUIRE(CALL(cuMemFree_v2, address) == 0));
}

int main(int count, char **words) {
    void *volatile block;
    printf("at the start: errno %d, ", errno);
    printf("dlerror %s\n", dlerror() ? "set" : "clear");
    OBSERVE(block = malloc(100 * MIB));
    free(block);
    OBSERVE(REQUIRE(dlsym(RTLD_DEFAULT, "printf")));
    OBSERVE(REQUIRE(!dlsym(RTLD_DEFAULT, "no_such_function")));
    if (count > 1) use_cuda();
    else printf("threads %d\n", entries("/proc/self/task"));

    printf("umask %o, descriptors %d\n", umask(0), entries("/proc/self/fd"));
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (int number = 1; number <= SIGRTMAX; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_DFL)
            printf("signal %d is %s\n", number, action.sa_handler == SIG_IGN ? "ignored" : "handled");
        if (sigismember(&blocked, number) == 1) printf("signal %d is blocked\n", number);
    }
}
