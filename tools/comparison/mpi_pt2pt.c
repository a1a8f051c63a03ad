// Two ranks of any MPI, measured as ucr-bench measures ucr.
//
// usage: mpi_pt2pt TEST SECONDS CPU0 CPU1 WINDOW MODE SIZE...
//   TEST  latency, bw, put_latency or get_latency
//   MODE  single, multiple (a buffer for each message of a window), or touch (multiple, and the
//         sender writes and the receiver reads every byte)
#include "harness.h"

#include <mpi.h>

static int rank, size, window, multiple, touch;
static size_t stride;
static char *source, *target;
static MPI_Request *requests;
static MPI_Win exposed;
static volatile uint64_t sink;

static void produce(char *buffer) {
    static char fill;
    if (touch) memset(buffer, ++fill, size);
}

static void consume(const char *buffer) {
    if (!touch) return;
    uint64_t sum = 0;
    for (int i = 0; i < size / 8; i++) sum += ((const uint64_t *)buffer)[i];
    sink = sum;
}

static void round_trip(void) {
    for (int sender = 0; sender < 2; sender++)
        if (rank == sender) {
            produce(source);
            MPI_Send(source, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(target, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            consume(target);
        }
}

static void acknowledged_window(void) {
    char ack = 0;
    if (rank == 0) {
        for (int i = 0; touch && i < window; i++) produce(source + i * stride);
        for (int i = 0; i < window; i++)
            MPI_Isend(source + i * stride, size, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &requests[i]);
        MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
        MPI_Recv(&ack, 1, MPI_BYTE, 1, 2, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
        for (int i = 0; i < window; i++)
            MPI_Irecv(target + i * stride, size, MPI_BYTE, 0, 1, MPI_COMM_WORLD, &requests[i]);
        MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; touch && i < window; i++) consume(target + i * stride);
        MPI_Send(&ack, 1, MPI_BYTE, 0, 2, MPI_COMM_WORLD);
    }
}

static void put(void) {
    if (rank == 1) return;
    MPI_Put(source, size, MPI_BYTE, 1, 0, size, MPI_BYTE, exposed);
    MPI_Win_flush(1, exposed);
}

static void get(void) {
    if (rank == 1) return;
    MPI_Get(target, size, MPI_BYTE, 1, 0, size, MPI_BYTE, exposed);
    MPI_Win_flush(1, exposed);
}

static void (*step)(void);

// Rank 0's time.
static timing pass(long n) {
    MPI_Barrier(MPI_COMM_WORLD);
    double began = now();
    for (long i = 0; i < n; i++) step();
    double took = now() - began;
    MPI_Bcast(&took, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return (timing){took, took};
}

static double measure(double budget) {
    int streams = step == acknowledged_window, one_sided = step == put || step == get;
    stride = streams && multiple ? ((size_t)size + 63) / 64 * 64 : 0;
    size_t bytes = stride ? stride * window : (size_t)size;
    source = allocate(streams && rank == 1 ? 1 : bytes);
    target = allocate(streams && rank == 0 ? 1 : bytes);
    if (one_sided) {
        void *base;
        MPI_Win_allocate(size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &exposed);
        memset(base, 1, size);
        MPI_Win_lock_all(0, exposed);
    }
    double seconds = seconds_per(pass, budget);
    if (one_sided) MPI_Win_unlock_all(exposed), MPI_Win_free(&exposed);
    free(source), free(target);
    return seconds / (streams ? window : step == round_trip ? 2 : 1);
}

int main(int argc, char **argv) {
    static const struct { const char *name; void (*step)(void); } tests[] = {
        {"latency", round_trip}, {"bw", acknowledged_window}, {"put_latency", put},
        {"get_latency", get},
    };
    for (size_t i = 0; argc > 7 && i < sizeof tests / sizeof *tests; i++)
        if (!strcmp(argv[1], tests[i].name)) step = tests[i].step;
    if (!step) return fputs("usage: mpi_pt2pt TEST SECONDS CPU0 CPU1 WINDOW MODE SIZE...\n", stderr), 2;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    pin(atoi(argv[3 + rank]));
    window = atoi(argv[5]);
    multiple = strcmp(argv[6], "single") != 0, touch = !strcmp(argv[6], "touch");
    requests = (MPI_Request *)allocate(window * sizeof *requests);
    for (int i = 7; i < argc; i++) {
        size = atoi(argv[i]);
        double seconds = measure(atof(argv[2]));
        if (rank == 0) printf("%s %d %g\n", argv[1], size, seconds);
    }
    return MPI_Finalize();
}
