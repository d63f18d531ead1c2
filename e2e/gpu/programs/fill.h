// What every compiled filler does: take memory in one way until it is refused, then give it back.
// The commands and events are those of workloads/filling.py.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

constexpr size_t MIB = 1 << 20;
// The runtime and the driver use the same number.
constexpr int OUT_OF_MEMORY = 2;

// Whether the call succeeded. Any failure but out-of-memory ends the program.
#define GRANTED(call) granted((call), #call)
#define MUST(call) (GRANTED(call) || fail(OUT_OF_MEMORY, #call))

inline bool fail(int result, const char *call) {
    fprintf(stderr, "%s returned %d\n", call, result);
    exit(1);
}

inline bool granted(int result, const char *call) {
    return result == 0 || (result != OUT_OF_MEMORY && fail(result, call));
}

struct Kind {
    const char *name;
    // Takes about that many bytes, and says whether it got them.
    bool (*take)(size_t bytes);
};

// Run last to first by the command `release`.
static std::vector<std::function<void()>> releases;

inline const Kind &choose(const std::vector<Kind> &kinds, int argc, char **argv) {
    for (const Kind &kind : kinds)
        if (argc == 2 && strcmp(argv[1], kind.name) == 0) return kind;
    fprintf(stderr, "give one of:");
    for (const Kind &kind : kinds) fprintf(stderr, " %s", kind.name);
    fprintf(stderr, "\n");
    exit(2);
}

inline void fill(const Kind &kind, size_t ceiling) {
    size_t taken = 0;
    // 1 MiB and 4 KiB costs a whole 2 MiB page, which catches an account that charges what was asked.
    for (size_t size : {256 * MIB, 32 * MIB, MIB + 4096})
        while (taken < ceiling && kind.take(size)) taken += size;
    printf("{\"event\": \"fill\", \"refused\": %s}\n", taken < ceiling ? "true" : "false");
}

inline void serve(const Kind &kind) {
    setvbuf(stdout, nullptr, _IOLBF, 0);
    puts("{\"event\": \"ready\"}");
    char line[64];
    size_t ceiling;
    while (fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "fill %zu", &ceiling) == 1) {
            fill(kind, ceiling);
        } else if (strcmp(line, "release\n") == 0) {
            for (; !releases.empty(); releases.pop_back()) releases.back()();
            puts("{\"event\": \"release\"}");
        } else {
            return;
        }
    }
}
