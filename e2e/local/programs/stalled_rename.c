// For LD_PRELOAD: a file system on which a rename never ends. It prints the new name first.
#include <stdio.h>
#include <unistd.h>

int rename(const char *from, const char *to) {
    dprintf(STDOUT_FILENO, "%s\n", to);
    for (;;) pause();
}
