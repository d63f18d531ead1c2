// For LD_AUDIT: the driver's function NAME, of up to three arguments, makes the file $E2E_GATE/entered, and
// begins only once there is a file $E2E_GATE/open.
#include <fcntl.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int (*real)(void *, void *, void *);

static int gated(void *a, void *b, void *c) {
    int folder = open(getenv("E2E_GATE"), O_DIRECTORY | O_CLOEXEC);
    close(openat(folder, "entered", O_CREAT | O_CLOEXEC, 0600));
    while (faccessat(folder, "open", F_OK, 0) != 0) usleep(5000);
    close(folder);
    return real(a, b, c);
}

unsigned la_version(unsigned version) { return version; }

unsigned la_objopen(struct link_map *map, Lmid_t list, uintptr_t *is_driver) {
    *is_driver = strstr(map->l_name, "libcuda") != NULL;
    return LA_FLG_BINDTO | LA_FLG_BINDFROM;
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *is_driver, unsigned *flags,
                       const char *name) {
    if (*is_driver != 1 || strcmp(name, NAME))
        return symbol->st_value;
    real = (void *)symbol->st_value;
    return (uintptr_t)gated;
}
