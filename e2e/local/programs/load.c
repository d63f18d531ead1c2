// load LIBRARY FLAGS [FUNCTION]: opens a library, calls a function of its if one is named, and waits for
// the end of the input.
#include <dlfcn.h>

#include "driver.h"

int main(int count, char **words) {
    void *library = dlopen(words[1], atoi(words[2]));
    REQUIRE(library);
    if (count > 3) ((int (*)(void))dlsym(library, words[3]))();
    fflush(stdout);
    getchar();
}
