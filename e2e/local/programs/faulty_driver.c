// For LD_AUDIT: it puts faults into the simulator's driver, beneath the shim.
//
//   -DCHECKPOINT=CODE  A checkpoint fails with that code, and leaves the process in the state -DLEAVES=STATE.
//   -DRESTORE=CODE     A restore fails with that code.
//   -DBRANCH=NUMBER    NVML gives that as the driver's branch.
//   -DUNMAPS=COUNT     The process stops itself after that many unmappings.
//   -DCOPY=FUNCTION    The tenth call of that function, which copies in a stream, fails.
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

// CUprocessState, and a driver that does not tell.
enum { RUNNING, LOCKED, CHECKPOINTED, FAILED, UNTOLD };

#ifdef CHECKPOINT
#define NOT_SUPPORTED 801
#define ILLEGAL_STATE 401

static int (*real_checkpoint)(int, void *), (*real_unlock)(int, void *), (*real_state)(int, int *);

static int checkpoint(int pid, void *arguments) {
    if (LEAVES == RUNNING) real_unlock(pid, NULL);
    if (LEAVES == CHECKPOINTED) real_checkpoint(pid, arguments);
    return CHECKPOINT;
}

static int unlock(int pid, void *arguments) {
    return LEAVES == FAILED ? ILLEGAL_STATE : real_unlock(pid, arguments);
}

static int state(int pid, int *out) {
    if (LEAVES == UNTOLD) return NOT_SUPPORTED;
    int code = real_state(pid, out);
    if (LEAVES == FAILED && *out == LOCKED) *out = FAILED;
    return code;
}
#endif

#ifdef RESTORE
static int restore(int pid, void *arguments) { return RESTORE; }
#endif

#ifdef BRANCH
static int version(char *out, unsigned room) {
    snprintf(out, room, "%d.57.08", BRANCH);
    return 0;
}
#endif

#ifdef UNMAPS
static int (*real_unmap)(uint64_t, size_t);

static int unmap(uint64_t address, size_t size) {
    static int done;
    if (done++ == UNMAPS) raise(SIGSTOP);
    return real_unmap(address, size);
}
#endif

#ifdef COPY
#define UNKNOWN 999
#define QUOTE(word) #word
#define NAME_OF(function) QUOTE(function)

static int (*real_copy)(uint64_t, uint64_t, size_t, void *);

static int copy(uint64_t to, uint64_t from, size_t size, void *stream) {
    static _Atomic int calls;
    return ++calls == 10 ? UNKNOWN : real_copy(to, from, size, stream);
}
#endif

unsigned la_version(unsigned version) { return version; }

unsigned la_objopen(struct link_map *object, Lmid_t space, uintptr_t *cookie) {
    int is_driver = strstr(object->l_name, "/libcuda.so") || strstr(object->l_name, "/libnvidia-ml.so");
    return is_driver ? LA_FLG_BINDTO : 0;
}

uintptr_t la_symbind64(Elf64_Sym *symbol, unsigned index, uintptr_t *from, uintptr_t *to, unsigned *flags,
                       const char *name) {
#define REPLACE(function, real, ours)       \
    if (strcmp(name, function) == 0) {      \
        real = (void *)symbol->st_value;    \
        return (uintptr_t)ours;             \
    }
#ifdef CHECKPOINT
    REPLACE("cuCheckpointProcessCheckpoint", real_checkpoint, checkpoint)
    REPLACE("cuCheckpointProcessUnlock", real_unlock, unlock)
    REPLACE("cuCheckpointProcessGetState", real_state, state)
#endif
#ifdef UNMAPS
    REPLACE("cuMemUnmap", real_unmap, unmap)
#endif
#ifdef COPY
    REPLACE(NAME_OF(COPY), real_copy, copy)
#endif
#ifdef RESTORE
    if (strcmp(name, "cuCheckpointProcessRestore") == 0) return (uintptr_t)restore;
#endif
#ifdef BRANCH
    if (strcmp(name, "nvmlSystemGetDriverVersion") == 0) return (uintptr_t)version;
#endif
    return symbol->st_value;
}
