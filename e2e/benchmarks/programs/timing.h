// Clocks, medians, and the commands and events by which a program talks to its benchmark.
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// Ends the program unless the call returns 0.
#define MUST(call) must((call), #call)

static inline void must(int result, const char *call) {
    if (result == 0) return;
    fprintf(stderr, "%s returned %d\n", call, result);
    exit(1);
}

static inline double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static inline int by_value(const void *left, const void *right) {
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static inline double median(double *values, int count) {
    qsort(values, count, sizeof *values, by_value);
    return values[count / 2];
}

static inline void report_ready(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("{\"event\": \"ready\"}");
}

// The next command, or NULL when there are no more.
static inline const char *next_command(void) {
    static char command[64];
    return scanf("%63s", command) == 1 ? command : NULL;
}

static inline void report_time(const char *command, double ns) {
    printf("{\"event\": \"%s\", \"time\": %f}\n", command, ns);
}
