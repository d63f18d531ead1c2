// For LD_AUDIT: the driver's function NAME, of up to three arguments, begins late.
//
//   -DMS=COUNT  It waits that many milliseconds. Otherwise it makes the file $E2E_GATE/entered, and waits for
//               a file $E2E_GATE/open.
//   -DTELLS     It says on standard error when it returns.
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int (*real)(void *, void *, void *);

static int delayed(void *a, void *b, void *c) {
#ifdef MS
    usleep(MS * 1000);
#else
    int folder = open(getenv("E2E_GATE"), O_DIRECTORY | O_CLOEXEC);
    close(openat(folder, "entered", O_CREAT | O_CLOEXEC, 0600));
    while (faccessat(folder, "open", F_OK, 0) != 0) usleep(5000);
    close(folder);
#endif
    int result = real(a, b, c);
#ifdef TELLS
    dprintf(2, "%s returned\n", NAME);
#endif
    return result;
}

unsigned la_version(unsigned version) { return version; }

unsigned la_objopen(struct link_map *map, Lmid_t list, uintptr_t *is_driver) {
    *is_driver = strstr(map->l_name, "libnvidia-ml") || strstr(map->l_name, "libcuda");
    return LA_FLG_BINDTO | LA_FLG_BINDFROM;
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *is_driver, unsigned *flags,
                       const char *name) {
    if (*is_driver != 1 || strcmp(name, NAME))
        return symbol->st_value;
    // The shim's first lookup of this one is to learn which library it is in.
    static int lookups;
    if (!strcmp(name, "nvmlInit_v2") && !lookups++)
        return symbol->st_value;
    real = (void *)symbol->st_value;
    return (uintptr_t)delayed;
}
