// crowd COUNT: starts that many processes at once. Says "seated" when each has started CUDA. They all last
// until the end of the input.
#include <unistd.h>

#include "driver.h"

int main(int count, char **words) {
    int results[2];
    char succeeded;
    REQUIRE(pipe(results) == 0);
    for (int started = 0; started < atoi(words[1]); started++) {
        pid_t child = fork();
        REQUIRE(child >= 0);
        if (child == 0) {
            succeeded = cuInit(0) == 0;
            REQUIRE(write(results[1], &succeeded, 1) == 1);
            return getchar() != EOF;
        }
    }
    for (int heard = 0; heard < atoi(words[1]); heard++) REQUIRE(read(results[0], &succeeded, 1) == 1 && succeeded);
    puts("seated");
    fflush(stdout);
    getchar();
}
