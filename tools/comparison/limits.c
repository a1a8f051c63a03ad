// What the machine does between two processes with no library in the way.
//
// usage: limits TEST SECONDS CPU0 CPU1 SIZE...
//   latency  half a round trip through two rings; the size does not matter
//   bw       up to 8 bytes a ring of small slots; above, CMA by one side, CMA by both, and a
//            pipelined copy through shared memory
//   memcpy   one copy on one core
//   hop      a cache line's way from one core to the other, in a few brief trials
#include "harness.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SLOTS = 256, WINDOW = 64, CHUNK = 32 << 10, CHUNKS = 16, HOP_TRIALS = 5, HOP_TRIPS = 300 };

typedef struct { _Alignas(128) _Atomic uint64_t n; } counter;
typedef struct { _Alignas(64) _Atomic uint64_t seq; uint64_t payload; } slot;

static struct {
    counter arrived[2], tail, head;
    slot ring[2][SLOTS];
    _Alignas(4096) char chunks[CHUNKS][CHUNK];
    double took;
} *shared;
static char *source, *target;  // private to each process, at the same address in both
static size_t size;
static int rank;
static pid_t peer;

static uint64_t load(_Atomic uint64_t *a) { return atomic_load_explicit(a, memory_order_acquire); }
static void store(_Atomic uint64_t *a, uint64_t v) { atomic_store_explicit(a, v, memory_order_release); }
static void await(_Atomic uint64_t *a, uint64_t v) { while (load(a) < v) {} }

static void barrier(void) {
    static uint64_t round;
    store(&shared->arrived[rank].n, ++round);
    await(&shared->arrived[!rank].n, round);
}

// One ring per direction, with the flag in the payload's cache line.
static void round_trips(uint64_t n) {
    for (uint64_t i = 1; i <= n; i++) {
        if (rank == 0) store(&shared->ring[0][i % SLOTS].seq, i);
        await(&shared->ring[!rank][i % SLOTS].seq, i);
        if (rank == 1) store(&shared->ring[1][i % SLOTS].seq, i);
    }
}

static void hops(uint64_t n) {
    for (uint64_t i = rank; i < 2 * n; i += 2) await(&shared->head.n, i), store(&shared->head.n, i + 1);
}

// Each window is acknowledged once.
static void ring_windows(uint64_t n) {
    for (uint64_t i = 1; i <= n * WINDOW; i++) {
        slot *s = &shared->ring[0][i % SLOTS];
        if (rank == 0) s->payload = i, store(&s->seq, i);
        else await(&s->seq, i), memcpy(target, &s->payload, 8);
        if (i % WINDOW == 0) (rank == 0 ? await : store)(&shared->tail.n, i);
    }
}

static void cma(size_t offset, size_t len) {
    struct iovec from = {source + offset, len}, to = {target + offset, len};
    ssize_t done = rank == 1 ? process_vm_readv(peer, &to, 1, &from, 1, 0)
                             : process_vm_writev(peer, &from, 1, &to, 1, 0);
    if (done == (ssize_t)len) return;
    perror("process_vm_readv/writev");
    kill(peer, SIGKILL), exit(1);  // or the peer would spin for ever
}
static void cma_receiver(uint64_t n) { while (rank == 1 && n--) cma(0, size); }
static void cma_both_sides(uint64_t n) { while (n--) cma(rank * (size / 2), size / 2); }

static void memcpy_one_core(uint64_t n) {
    while (rank == 1 && n--) {
        memcpy(target, source, size);
        __asm__ volatile("" ::: "memory");
    }
}

static void pipeline(uint64_t n) {
    for (uint64_t i = 0; n--;)
        for (size_t at = 0; at < size; at += CHUNK, i++) {
            size_t len = size - at < CHUNK ? size - at : CHUNK;
            if (rank == 0) {
                if (i >= CHUNKS) await(&shared->tail.n, i - CHUNKS + 1);
                memcpy(shared->chunks[i % CHUNKS], source + at, len);
                store(&shared->head.n, i + 1);
            } else {
                await(&shared->head.n, i + 1);
                memcpy(target + at, shared->chunks[i % CHUNKS], len);
                store(&shared->tail.n, i + 1);
            }
        }
}

static void (*method)(uint64_t);

static timing pass(long n) {
    if (rank == 0) {
        memset(shared->ring, 0, sizeof shared->ring);
        store(&shared->tail.n, 0), store(&shared->head.n, 0);
    }
    barrier();
    double began = now();
    barrier();  // so that rank 1 does no work before rank 0 has read the clock
    method(n);
    barrier();
    if (rank == 0) shared->took = now() - began;
    barrier();
    return (timing){shared->took, shared->took};
}

static double budget;

static void report(const char *name, void (*chosen)(uint64_t), int messages) {
    method = chosen;
    double seconds = seconds_per(pass, budget) / messages;
    if (rank == 0) printf("%s %zu %g\n", name, size, seconds);
}

static void report_hops(void) {
    method = hops;
    for (int trial = 0; trial < HOP_TRIALS; trial++) {
        double seconds = pass(HOP_TRIPS).counted / (2 * HOP_TRIPS);
        if (rank == 0) printf("hop %zu %g\n", size, seconds);
    }
}

int main(int argc, char **argv) {
    if (argc < 6) return fputs("usage: limits TEST SECONDS CPU0 CPU1 SIZE...\n", stderr), 2;
    budget = atof(argv[2]);
    size_t largest = 8;
    for (int i = 5; i < argc; i++)
        if ((size = atol(argv[i])) > largest) largest = size;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    source = allocate(largest), target = allocate(largest);
    pid_t child = fork();
    if (shared == MAP_FAILED || child < 0) fail("setting up");
    rank = child == 0, peer = rank ? getppid() : child;
    if (rank == 1) prctl(PR_SET_PDEATHSIG, SIGKILL);
    pin(atoi(argv[3 + rank]));
    memset(source, 2, largest), memset(target, 3, largest);  // pages of its own

    for (int i = 5; i < argc; i++) {
        size = atol(argv[i]);
        if (!strcmp(argv[1], "latency")) report("ring", round_trips, 2);
        else if (!strcmp(argv[1], "hop")) report_hops();
        else if (!strcmp(argv[1], "memcpy")) report("memcpy_one_core", memcpy_one_core, 1);
        else if (size <= 8) report("ring", ring_windows, WINDOW);
        else {
            report("cma_receiver", cma_receiver, 1);
            report("cma_both_sides", cma_both_sides, 1);
            report("pipeline", pipeline, 1);
        }
    }
    if (rank == 0) wait(NULL);
    return 0;
}
