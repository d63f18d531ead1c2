// Grows a heap that earns the process an agent, says how many threads it has, and ends its main thread.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCKS = 12, BLOCK = 32 << 20 };

void *kept[BLOCKS];

int main(void) {
    for (int i = 0; i < BLOCKS; i++) kept[i] = memset(malloc(BLOCK), 1, BLOCK);
    FILE *status = fopen("/proc/self/status", "r");
    for (char line[256]; fgets(line, sizeof line, status);)
        if (strncmp(line, "Threads:", 8) == 0) fputs(line, stdout);
    pthread_exit(NULL);
}
