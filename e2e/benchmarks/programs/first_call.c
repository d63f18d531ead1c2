// On each command, starts a crowd of copies that call cuInit at the same moment. Usage: first_call COUNT
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

enum { MAX_CROWD = 256 };
// A copy's descriptors. It goes on when the far end of START closes, and exits when that of STAY does.
enum { RESULTS = 100, START, STAY };

extern char **environ;

static void send_time(double ns) {
    must(write(RESULTS, &ns, sizeof ns) != sizeof ns, "write");
}

static void wait_for_close(int descriptor) {
    char unused;
    must(read(descriptor, &unused, 1), "read");
}

static int be_copy(void) {
    send_time(0);
    wait_for_close(START);
    const double started = now_ns();
    MUST(cuInit(0));
    send_time(now_ns() - started);
    wait_for_close(STAY);
    return 0;
}

static void receive_times(int results, double *times, int count) {
    for (int i = 0; i < count; i++) must(read(results, &times[i], sizeof *times) != sizeof *times, "read");
}

static double time_crowd(char *program, int count) {
    int results[2], start[2], stay[2];
    MUST(pipe(results) | pipe(start) | pipe(stay));
    posix_spawn_file_actions_t actions;
    MUST(posix_spawn_file_actions_init(&actions));
    MUST(posix_spawn_file_actions_adddup2(&actions, results[1], RESULTS));
    MUST(posix_spawn_file_actions_adddup2(&actions, start[0], START));
    MUST(posix_spawn_file_actions_adddup2(&actions, stay[0], STAY));
    MUST(posix_spawn_file_actions_addclose(&actions, start[1]));
    MUST(posix_spawn_file_actions_addclose(&actions, stay[1]));
    char *arguments[] = {program, "copy", NULL};
    pid_t child;
    for (int i = 0; i < count; i++) MUST(posix_spawn(&child, program, &actions, NULL, arguments, environ));
    posix_spawn_file_actions_destroy(&actions);
    MUST(close(results[1]) | close(start[0]) | close(stay[0]));

    double times[MAX_CROWD];
    receive_times(results[0], times, count);
    MUST(close(start[1]));
    receive_times(results[0], times, count);
    MUST(close(stay[1]) | close(results[0]));
    for (int status; wait(&status) > 0;) must(status, "a copy");
    return median(times, count);
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "copy") == 0) return be_copy();
    const int count = argc == 2 ? atoi(argv[1]) : 0;
    if (count < 1 || count > MAX_CROWD) {
        fprintf(stderr, "usage: first_call COUNT, from 1 to %d\n", MAX_CROWD);
        return 2;
    }
    report_ready();
    for (const char *command; (command = next_command());) report_time(command, time_crowd(argv[0], count));
}
