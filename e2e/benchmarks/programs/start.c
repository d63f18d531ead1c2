// Starts copies of itself that do nothing. `spawn` times them, and `threads` has one count its threads.
#include <spawn.h>
#include <sys/wait.h>

#include "timing.h"

enum { SPAWNS = 15 };

extern char **environ;

static double time_copy(char *program, char *role) {
    char *arguments[] = {program, role, NULL};
    pid_t child;
    int status = -1;
    const double started = now_ns();
    MUST(posix_spawn(&child, program, NULL, NULL, arguments, environ));
    waitpid(child, &status, 0);
    must(status, role);
    return now_ns() - started;
}

static int report_threads(void) {
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    int threads;
    while (status && fgets(line, sizeof line, status)) {
        if (sscanf(line, "Threads: %d", &threads) != 1) continue;
        printf("{\"event\": \"threads\", \"threads\": %d}\n", threads);
        return 0;
    }
    return 1;
}

int main(int argc, char **argv) {
    if (argc == 2) return strcmp(argv[1], "threads") == 0 ? report_threads() : 0;
    report_ready();
    for (const char *command; (command = next_command());) {
        if (strcmp(command, "threads") == 0) {
            time_copy(argv[0], "threads");
            continue;
        }
        double times[SPAWNS];
        for (int i = 0; i < SPAWNS; i++) times[i] = time_copy(argv[0], "nothing");
        report_time(command, median(times, SPAWNS));
    }
}
