// Says which library's malloc C++'s `new` is bound to, before and after cuInit, and that it still works.
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

int cuInit(unsigned flags);
void *cxx_new(size_t size) __asm__("_Znwm");
void cxx_delete(void *block) __asm__("_ZdlPv");

static ElfW(Addr) dynamic(const struct link_map *library, long tag) {
    const ElfW(Dyn) *entry = library->l_ld;
    while (entry->d_tag != tag) entry++;
    return entry->d_un.d_ptr;
}

static void report(void) {
    cxx_delete(memset(cxx_new(100), 1, 100));
    const struct link_map *library = dlopen("libstdc++.so.6", RTLD_LAZY);
    const ElfW(Sym) *symbols = (void *)dynamic(library, DT_SYMTAB);
    const char *names = (void *)dynamic(library, DT_STRTAB);
    const ElfW(Rela) *slot = (void *)dynamic(library, DT_JMPREL);
    while (strcmp(names + symbols[ELF64_R_SYM(slot->r_info)].st_name, "malloc") != 0) slot++;
    Dl_info bound;
    dladdr(*(void **)(library->l_addr + slot->r_offset), &bound);
    puts(strstr(bound.dli_fname, "libgpuslice") ? "shim" : strrchr(bound.dli_fname, '/') + 1);
}

int main(void) {
    report();
    if (cuInit(0)) return 1;
    report();
}
