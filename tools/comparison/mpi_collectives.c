// The collectives of any MPI, measured as ucr-bench measures ucr's. The figure of a nonblocking one
// is its pure communication: the start, followed at once by the wait.
//
// usage: mpi_collectives TEST,... SECONDS CPU0 CPU1 SIZE...
#include "harness.h"

#include <mpi.h>

#define WORLD MPI_COMM_WORLD

static int rank, ranks, size, floats, *counts, *offsets, *shares;
static char *in, *out;
static MPI_Request request;

static void finish(void) { MPI_Wait(&request, MPI_STATUS_IGNORE); }

static void barrier(void) { MPI_Barrier(WORLD); }
static void bcast(void) { MPI_Bcast(out, size, MPI_BYTE, 0, WORLD); }
static void reduce(void) { MPI_Reduce(in, out, floats, MPI_FLOAT, MPI_SUM, 0, WORLD); }
static void allreduce(void) { MPI_Allreduce(in, out, floats, MPI_FLOAT, MPI_SUM, WORLD); }
static void reduce_scatter(void) { MPI_Reduce_scatter(in, out, shares, MPI_FLOAT, MPI_SUM, WORLD); }
static void scan(void) { MPI_Scan(in, out, floats, MPI_FLOAT, MPI_SUM, WORLD); }
static void gather(void) { MPI_Gather(in, size, MPI_BYTE, out, size, MPI_BYTE, 0, WORLD); }
static void scatter(void) { MPI_Scatter(in, size, MPI_BYTE, out, size, MPI_BYTE, 0, WORLD); }
static void allgather(void) { MPI_Allgather(in, size, MPI_BYTE, out, size, MPI_BYTE, WORLD); }
static void alltoall(void) { MPI_Alltoall(in, size, MPI_BYTE, out, size, MPI_BYTE, WORLD); }

static void gatherv(void) {
    MPI_Gatherv(in, size, MPI_BYTE, out, counts, offsets, MPI_BYTE, 0, WORLD);
}

static void scatterv(void) {
    MPI_Scatterv(in, counts, offsets, MPI_BYTE, out, size, MPI_BYTE, 0, WORLD);
}

static void allgatherv(void) {
    MPI_Allgatherv(in, size, MPI_BYTE, out, counts, offsets, MPI_BYTE, WORLD);
}

static void alltoallv(void) {
    MPI_Alltoallv(in, counts, offsets, MPI_BYTE, out, counts, offsets, MPI_BYTE, WORLD);
}

static void ibarrier(void) { MPI_Ibarrier(WORLD, &request), finish(); }
static void ibcast(void) { MPI_Ibcast(out, size, MPI_BYTE, 0, WORLD, &request), finish(); }

static void iallreduce(void) {
    MPI_Iallreduce(in, out, floats, MPI_FLOAT, MPI_SUM, WORLD, &request), finish();
}

static void ialltoall(void) {
    MPI_Ialltoall(in, size, MPI_BYTE, out, size, MPI_BYTE, WORLD, &request), finish();
}

// How many blocks of `size` bytes a buffer holds.
typedef enum { NONE, ONE, EACH_RANK, EACH_RANK_AT_ROOT } blocks;

static const struct test {
    const char *name;
    void (*call)(void);
    blocks in, out;
} *test, tests[] = {
    {"barrier", barrier, NONE, NONE},
    {"bcast", bcast, NONE, ONE},
    {"reduce", reduce, ONE, ONE},
    {"allreduce", allreduce, ONE, ONE},
    {"gather", gather, ONE, EACH_RANK_AT_ROOT},
    {"gatherv", gatherv, ONE, EACH_RANK_AT_ROOT},
    {"scatter", scatter, EACH_RANK_AT_ROOT, ONE},
    {"scatterv", scatterv, EACH_RANK_AT_ROOT, ONE},
    {"allgather", allgather, ONE, EACH_RANK},
    {"allgatherv", allgatherv, ONE, EACH_RANK},
    {"alltoall", alltoall, EACH_RANK, EACH_RANK},
    {"alltoallv", alltoallv, EACH_RANK, EACH_RANK},
    {"reduce_scatter", reduce_scatter, ONE, ONE},
    {"scan", scan, ONE, ONE},
    {"ibarrier", ibarrier, NONE, NONE},
    {"ibcast", ibcast, NONE, ONE},
    {"iallreduce", iallreduce, ONE, ONE},
    {"ialltoall", ialltoall, EACH_RANK, EACH_RANK},
};

static const struct test *find(const char *name) {
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++)
        if (!strcmp(name, tests[i].name)) return &tests[i];
    fprintf(stderr, "mpi_collectives: %s is not a test\n", name);
    exit(2);
}

// The ranks' average time in the calls, and the time that passed at rank 0.
static timing pass(long n) {
    double in_calls = 0;
    MPI_Barrier(WORLD);
    double began = now();
    for (long i = 0; i < n; i++) {
        double called = now();
        test->call();
        in_calls += now() - called;
        // A barrier keeps a call that carries data from overlapping the next.
        if (test->out != NONE) MPI_Barrier(WORLD);
    }
    double own[2] = {in_calls / ranks, rank == 0 ? now() - began : 0}, sum[2];
    MPI_Allreduce(own, sum, 2, MPI_DOUBLE, MPI_SUM, WORLD);
    return (timing){sum[0], sum[1]};
}

static size_t bytes_of(blocks held) {
    int for_each = held == EACH_RANK || (held == EACH_RANK_AT_ROOT && rank == 0);
    return (size_t)size * (for_each ? ranks : held == ONE);
}

static double measure(double budget) {
    floats = size / sizeof(float);
    for (int i = 0; i < ranks; i++) {
        counts[i] = size, offsets[i] = i * size;
        shares[i] = floats / ranks + (i < floats % ranks);
    }
    in = allocate(bytes_of(test->in) + 1), out = allocate(bytes_of(test->out) + 1);
    for (int i = 0; test->in == ONE && i < floats; i++) ((float *)in)[i] = 1;
    double seconds = seconds_per(pass, budget);
    free(in), free(out);
    return seconds;
}

int main(int argc, char **argv) {
    if (argc < 6) return fputs("usage: mpi_collectives TEST,... SECONDS CPU0 CPU1 SIZE...\n", stderr), 2;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    pin(atoi(argv[3 + rank % 2]));
    MPI_Barrier(WORLD);
    if (rank == 0) puts("joined"), fflush(stdout);
    counts = (int *)allocate(3 * ranks * sizeof(int)), offsets = counts + ranks, shares = offsets + ranks;
    for (char *names = strdup(argv[1]), *name; (name = strsep(&names, ","));) {
        test = find(name);
        int has_data = test->out != NONE;
        for (int i = 5; i < (has_data ? argc : 6); i++) {
            size = has_data ? atoi(argv[i]) : 0;
            double seconds = measure(atof(argv[2]));
            if (rank == 0) printf("%s %d %g\n", name, size, seconds);
        }
    }
    return MPI_Finalize();
}
