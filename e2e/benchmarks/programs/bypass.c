// Lets one process call the driver through the shim or around it, from one moment to the next.
//
// Two processes that run the same Python program differ in speed by a few percent, for as long as they
// live. A cost of half a percent shows only within one process. Libraries keep what they looked up in
// tables of function pointers, so this finds those pointers and swaps them.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_ROUTES = 4096, MAX_SLOTS = 1 << 17, PAGE = 4096 };

// The shim stands in front of these too.
static const char *const ALLOCATOR[] = {"malloc", "calloc", "aligned_alloc", "posix_memalign", NULL};

// One function, as the shim hands it out and as the driver has it.
struct route {
    uintptr_t shim, driver;
};

// A place in the program's memory that held a route's shim address.
struct slot {
    uintptr_t *at;
    struct route route;
    bool in_heap;
};

static struct route routes[MAX_ROUTES];
static struct slot slots[MAX_SLOTS];
static int route_count, slot_count;
static uintptr_t lowest = UINTPTR_MAX, highest;

static void add_route(void *shim, void *driver) {
    const struct route route = {(uintptr_t)shim, (uintptr_t)driver};
    if (!shim || !driver || shim == driver || route_count == MAX_ROUTES) return;
    routes[route_count++] = route;
    if (route.shim < lowest) lowest = route.shim;
    if (route.shim > highest) highest = route.shim;
}

static void scan(uintptr_t start, uintptr_t end, bool in_heap) {
    for (uintptr_t *at = (uintptr_t *)((start + 7) & -8); (uintptr_t)(at + 1) <= end; at++) {
        if (*at < lowest || *at > highest) continue;
        for (int i = 0; i < route_count && slot_count < MAX_SLOTS; i++) {
            if (*at != routes[i].shim) continue;
            // The loader makes the tables that it fills read-only.
            if (in_heap || mprotect((void *)((uintptr_t)at & -PAGE), PAGE, PROT_READ | PROT_WRITE) == 0)
                slots[slot_count++] = (struct slot){at, routes[i], in_heap};
            break;
        }
    }
}

static int scan_library(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    if (strstr(library->dlpi_name, "libgpuslice")) return 0;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        const uintptr_t start = library->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
        const bool ours = start <= (uintptr_t)routes && (uintptr_t)routes < end;
        if (segment->p_type == PT_LOAD && (segment->p_flags & PF_W) && !ours) scan(start, end, false);
    }
    return 0;
}

static void scan_heap(void) {
    FILE *mappings = fopen("/proc/self/maps", "r");
    char line[512];
    uintptr_t start = 0;
    while (!start && fgets(line, sizeof line, mappings))
        if (strstr(line, "[heap]")) sscanf(line, "%lx", &start);
    fclose(mappings);
    if (start) scan(start, (uintptr_t)sbrk(0), true);
}

// Finds the pointers to the named driver functions and the allocator's, and counts them. Call it once.
int find_pointers(const char *const *names, int count) {
    void *(*real_dlsym)(void *, const char *) = dlvsym(dlopen("libdl.so.2", RTLD_NOW), "dlsym", "GLIBC_2.2.5");
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    for (int i = 0; i < count; i++) {
        void *function = real_dlsym(driver, names[i]);
        add_route(dlsym(driver, names[i]), function);
        add_route(real_dlsym(RTLD_DEFAULT, names[i]), function);
    }
    // Asked of the shim itself: a program that is not position-independent has its own address for malloc.
    Dl_info found;
    if (!dladdr(dlsym(driver, "cuInit"), &found)) return 0;
    void *shim = dlopen(found.dli_fname, RTLD_NOW), *libc = dlopen("libc.so.6", RTLD_NOW);
    for (const char *const *name = ALLOCATOR; *name; name++)
        add_route(real_dlsym(shim, *name), real_dlsym(libc, *name));
    dl_iterate_phdr(scan_library, NULL);
    scan_heap();
    return slot_count;
}

// Writes every pointer, changed or not, so that each side pays the same for the switch.
void use_shim(bool on) {
    const uintptr_t heap_end = (uintptr_t)sbrk(0);
    for (const struct slot *slot = slots; slot < slots + slot_count; slot++) {
        // A match in the heap may be in a freed block, since reused or given back.
        if (slot->in_heap && (uintptr_t)slot->at >= heap_end) continue;
        if (*slot->at == slot->route.shim || *slot->at == slot->route.driver)
            *slot->at = on ? slot->route.shim : slot->route.driver;
    }
}
