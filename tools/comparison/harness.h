// What the C benchmarks share. All print "name bytes seconds-per-message" lines.
#define _GNU_SOURCE
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static void fail(const char *what) { perror(what), exit(1); }

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void pin(int cpu) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    if (sched_setaffinity(0, sizeof cpus, &cpus)) fail("sched_setaffinity");
}

// Page-aligned and resident.
static char *allocate(size_t bytes) {
    void *memory;
    if (posix_memalign(&memory, 4096, bytes)) fail("posix_memalign");
    return memset(memory, 1, bytes);
}

// Seconds that a number of iterations took: those that count, and all that passed.
typedef struct { double counted, passed; } timing;

// Seconds per iteration, by the method of `ucr-bench -t`: one iteration, then ever longer trials,
// then a run of about `budget` seconds. `pass` must return the same on all ranks.
static double seconds_per(timing (*pass)(long), double budget) {
    pass(1);
    for (long n = 1, fitted = 0;;) {
        timing took = pass(n);
        if (fitted && took.passed >= budget / 4) return took.counted / n;
        fitted = took.passed >= budget / 8;
        n = fitted ? 1 + n * budget / took.passed : n * 4;
    }
}
