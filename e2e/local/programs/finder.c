// finder FIRST SECOND: looks names up in every way, and prints whose function each lookup gave.
// It is linked to both libraries, which are builds of named.c.
#include <dlfcn.h>

#include "driver.h"

static void show(const char *how, const char *name, void *found, int callable) {
    const char *error = dlerror() ? "dlerror" : "no dlerror";
    printf("%s %s: %s, %s", how, name, found ? "found" : "null", error);
    if (found && callable) printf(", returns %d", ((int (*)(void))found)());
    puts("");
}

int main(int count, char **words) {
    const char *theirs[] = {"plain", "curl_easy_init", "cublasCreate_v2", "cuSomethingOfMine", "cuProfilerStart"};
    const char *drivers[] = {"cuInit", "cuMemAlloc_v2", "nvmlInit_v2", "cuGLInit", "cuNothing"};
    void *first = dlopen(words[1], RTLD_NOW), *second = dlopen(words[2], RTLD_NOW);
    void *program = dlopen(NULL, RTLD_NOW), *libc = dlopen("libc.so.6", RTLD_NOW);
    void *(*after_first)(const char *) = dlsym(first, "next_after_me");
    void *(*after_second)(const char *) = dlsym(second, "next_after_me");
    for (int at = 0; at < 10; at++) {
        int callable = at < 5;
        const char *name = callable ? theirs[at] : drivers[at - 5];
        show("default", name, dlsym(RTLD_DEFAULT, name), callable);
        show("next", name, dlsym(RTLD_NEXT, name), callable);
        show("program", name, dlsym(program, name), callable);
        show("first", name, dlsym(first, name), callable);
        show("second", name, dlsym(second, name), callable);
        show("libc", name, dlsym(libc, name), callable);
        show("after first", name, after_first(name), callable);
        show("after second", name, after_second(name), callable);
    }
}
