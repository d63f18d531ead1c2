// For LD_AUDIT: the driver's function NAME, of up to three arguments, begins MS milliseconds late.
// With -DTELLS, it says on standard error when it returns.
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int (*real)(void *, void *, void *);

static int slowed(void *a, void *b, void *c) {
    usleep(MS * 1000);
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
    return (uintptr_t)slowed;
}
