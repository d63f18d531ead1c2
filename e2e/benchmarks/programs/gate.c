// Times calls that only pass the gate. A command is a call and a route, such as `query-linked`.
#include "driver.h"

enum { BATCHES = 15, CALLS_A_BATCH = 1000, NO_TIMING = 2 };

// The simulator has a kernel of this name in every module. The real driver compiles this one.
static const char EMPTY_KERNEL[] = ".version 7.0\n.target sm_75\n.address_size 64\n"
                                   ".visible .entry sim_nop() { ret; }\n";

// A macro, so that the timed loop holds the call and nothing else.
#define MEASURE(name, call)                                                                                \
    if (strcmp(command, name) == 0) {                                                                      \
        double batches[BATCHES];                                                                           \
        for (int batch = 0; batch < BATCHES; batch++) {                                                    \
            int failures = 0;                                                                              \
            const double started = now_ns();                                                               \
            for (int i = 0; i < CALLS_A_BATCH; i++) failures |= call;                                      \
            batches[batch] = (now_ns() - started) / CALLS_A_BATCH;                                         \
            must(failures, #call);                                                                         \
            MUST(cuCtxSynchronize());                                                                      \
        }                                                                                                  \
        report_time(command, median(batches, BATCHES));                                                    \
    }

static void *look_up(const char *name) {
    void *function;
    int status;
    MUST(cuGetProcAddress_v2(name, &function, 12000, 0, &status));
    must(status, name);
    return function;
}

int main(void) {
    void *context = open_context(), *event, *module, *kernel;
    MUST(cuEventCreate(&event, NO_TIMING));
    MUST(cuModuleLoadData(&module, EMPTY_KERNEL));
    MUST(cuModuleGetFunction(&kernel, module, "sim_nop"));
    __typeof__(cuCtxGetCurrent) *query = look_up("cuCtxGetCurrent");
    __typeof__(cuEventRecord) *record = look_up("cuEventRecord");
    __typeof__(cuLaunchKernel) *launch = look_up("cuLaunchKernel");
    report_ready();
    for (const char *command; (command = next_command());) {
        MEASURE("query-linked", cuCtxGetCurrent(&context))
        MEASURE("query-looked-up", query(&context))
        MEASURE("record-linked", cuEventRecord(event, NULL))
        MEASURE("record-looked-up", record(event, NULL))
        MEASURE("launch-linked", cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL))
        MEASURE("launch-looked-up", launch(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL))
    }
}
