// Prints its stack from a fault inside the driver. Usage: unwinder hooked|gated
#include <execinfo.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

int cuInit(unsigned flags), cuCtxCreate_v2(void **context, unsigned flags, int device);
int cuMemAlloc_v2(uint64_t *address, size_t size), cuEventCreate(void **event, unsigned flags);

static void print_stack(int signal) {
    void *frames[64];
    backtrace_symbols_fd(frames, backtrace(frames, 64), STDOUT_FILENO);
    _exit(0);
}

int main(int argc, char **argv) {
    void *context, *nowhere = (void *)8;
    if (argc != 2 || cuInit(0) || cuCtxCreate_v2(&context, 0, 0)) return 2;
    signal(SIGSEGV, print_stack);
    strcmp(argv[1], "hooked") == 0 ? cuMemAlloc_v2(nowhere, 8) : cuEventCreate(nowhere, 0);
    return 1;
}
