// starter FORM PROGRAM VARIABLE...: starts PROGRAM by one form of exec or spawn, with only these variables.
#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

#define IS(name) (strcmp(form, name) == 0)

int main(int count, char **words) {
    char *form = words[1], *program = words[2], **variables = words + 3;
    char *arguments[] = {program, NULL};
    pid_t child = 0;

    if (IS("execve")) execve(program, arguments, variables);
    if (IS("execvpe")) execvpe(program, arguments, variables);
    if (IS("execle")) execle(program, program, "1", "2", "3", "4", "5", "6", NULL, variables);
    if (IS("fexecve")) fexecve(open(program, O_RDONLY), arguments, variables);
#if __GLIBC_PREREQ(2, 34)
    if (IS("execveat")) execveat(AT_FDCWD, program, arguments, variables, 0);
#else
    if (IS("execveat")) execve(program, arguments, variables);
#endif
    if (IS("posix_spawn")) REQUIRE(posix_spawn(&child, program, NULL, NULL, arguments, variables) == 0);
    if (IS("posix_spawnp")) REQUIRE(posix_spawnp(&child, program, NULL, NULL, arguments, variables) == 0);
    if (IS("vfork") && (child = vfork()) == 0) _exit(execve(program, arguments, variables));

    // The rest pass on the process's own environment.
    clearenv();
    for (char **variable = variables; *variable; variable++) putenv(*variable);
    if (IS("execv")) execv(program, arguments);
    if (IS("execvp")) execvp(program, arguments);
    if (IS("execl")) execl(program, program, "1", "2", "3", "4", "5", "6", NULL);
    if (IS("execlp")) execlp(program, program, NULL);
    if (IS("system")) return system(program) != 0;
    if (IS("popen")) return pclose(popen(program, "w")) != 0;

    int status;
    REQUIRE(child > 0 && waitpid(child, &status, 0) == child);
    return status != 0;
}
