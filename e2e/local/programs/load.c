// load LIBRARY FLAGS [FUNCTION]: opens a library, and calls a function of its if one is named.
#include <dlfcn.h>

#include "driver.h"

int main(int count, char **words) {
    void *library = dlopen(words[1], atoi(words[2]));
    REQUIRE(library);
    return count > 3 ? ((int (*)(void))dlsym(library, words[3]))() : 0;
}
