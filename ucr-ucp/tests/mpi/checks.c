// What MPI programs rely on, with every byte checked.
//
// usage: checks CASE...
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? 0 : (fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #condition), exit(1), 0))
#define EACH(size) for (const int *size = SIZES; *size >= 0; size++)
#define WORLD MPI_COMM_WORLD

enum { MOST = 6 << 20, UNTOUCHED = 0xff };
static const int SIZES[] = {0, 1, 8, 57, 1000, 8192, 65535, 65536, 262144, 1048577, 5 << 20, -1};
static int rank, ranks;
static unsigned char out[MOST], in[MOST];

static unsigned char byte_at(int seed, int index) { return (seed * 31u + index + (index >> 12)) % 251; }

static void *fill(int seed, int size) {
    for (int i = 0; i < size; i++) out[i] = byte_at(seed, i);
    return out;
}

static void *blank(int size) { return memset(in, UNTOUCHED, size + 1); }

static int holds(int seed, int size) {
    for (int i = 0; i < size; i++)
        if (in[i] != byte_at(seed, i)) return 0;
    return in[size] == UNTOUCHED;
}

static int describes(MPI_Status *status, int source, int tag, int size) {
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return status->MPI_SOURCE == source && status->MPI_TAG == tag && count == size;
}

static void send(int seed, int size, int to, int tag) { MPI_Send(fill(seed, size), size, MPI_BYTE, to, tag, WORLD); }

static void expect(int seed, int size, int from, int tag) {
    MPI_Status status;
    MPI_Recv(blank(size), size + 1, MPI_BYTE, from, tag, WORLD, &status);
    CHECK(describes(&status, from, tag, size) && holds(seed, size));
}

static void sizes(void) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    EACH(size) {
        MPI_Request request;
        if (rank == 0) send(*size, *size, 1, 1), expect(-*size, *size, 1, 2);
        if (rank == 1) expect(*size, *size, 0, 1), send(-*size, *size, 0, 2);
        MPI_Irecv(blank(*size), *size, MPI_BYTE, previous, 3, WORLD, &request);
        send(rank, *size, next, 3);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(holds(previous, *size));
        MPI_Isend(fill(4, *size), *size, MPI_BYTE, rank, 4, WORLD, &request);
        expect(4, *size, rank, 4);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Sendrecv(NULL, 0, MPI_BYTE, next, 5, NULL, 0, MPI_BYTE, previous, 5, WORLD, MPI_STATUS_IGNORE);
}

static void any_source(void) {
    int next[ranks], total = 0;
    memset(next, 0, sizeof next);
    EACH(size) {
        if (rank != 0) send(rank, *size, 0, size - SIZES);
        total += ranks - 1;
    }
    while (rank == 0 && total--) {
        MPI_Status status;
        MPI_Recv(blank(MOST - 1), MOST, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        int from = status.MPI_SOURCE, index = next[from]++;
        CHECK(describes(&status, from, index, SIZES[index]) && holds(from, SIZES[index]));
    }
}

static void any_source_from_self(void) {
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(blank(8), 8, MPI_BYTE, MPI_ANY_SOURCE, 1, WORLD, &request);
    send(1, 8, rank, 1);
    MPI_Wait(&request, &status);
    CHECK(describes(&status, rank, 1, 8) && holds(1, 8));
}

// The round trip comes after the message, so that has arrived, unmatched, when the request is tested.
static void synchronous(void) {
    EACH(size) {
        if (rank == 0) {
            MPI_Request request;
            int done;
            MPI_Issend(fill(1, *size), *size, MPI_BYTE, 1, 1, WORLD, &request);
            send(0, 0, 1, 2), expect(0, 0, 1, 2);
            MPI_Test(&request, &done, MPI_STATUS_IGNORE);
            CHECK(!done);
            send(0, 0, 1, 3);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            MPI_Ssend(fill(4, *size), *size, MPI_BYTE, 1, 4, WORLD);
        } else if (rank == 1) {
            expect(0, 0, 0, 2), send(0, 0, 0, 2), expect(0, 0, 0, 3);
            expect(1, *size, 0, 1), expect(4, *size, 0, 4);
        }
    }
}

// Each size is received with its source and with any, posted before it is sent and after it arrives.
static void truncation(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    EACH(size) for (int way = 0; way < 4 && *size > 0; way++) {
        int room = *size / 2, from = way & 1 ? MPI_ANY_SOURCE : 1, early = way & 2, error;
        MPI_Request request;
        MPI_Status status;
        if (rank == 1) expect(0, 0, 0, 6), send(1, *size, 0, 7), send(2, *size, 0, 7);
        if (rank != 0) continue;
        blank(room);
        if (early) MPI_Irecv(in, room, MPI_BYTE, from, 7, WORLD, &request);
        send(0, 0, 1, 6);
        if (!early) MPI_Probe(1, 7, WORLD, MPI_STATUS_IGNORE);
        error = early ? MPI_Wait(&request, &status) : MPI_Recv(in, room, MPI_BYTE, from, 7, WORLD, &status);
        MPI_Error_class(error, &error);
        CHECK(error == MPI_ERR_TRUNCATE && in[room] == UNTOUCHED);
        CHECK(status.MPI_SOURCE == 1 && status.MPI_TAG == 7);
        expect(2, *size, 1, 7);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

static void probe(void) {
    EACH(size) {
        MPI_Status status;
        MPI_Message message;
        int found;
        if (rank == 1) send(1, *size, 0, 1), send(2, *size, 0, 2);
        if (rank != 0) continue;
        MPI_Probe(1, MPI_ANY_TAG, WORLD, &status);
        CHECK(describes(&status, 1, 1, *size));
        expect(1, *size, 1, 1);
        MPI_Iprobe(1, 3, WORLD, &found, &status);
        CHECK(!found);
        MPI_Mprobe(MPI_ANY_SOURCE, 2, WORLD, &message, &status);
        CHECK(describes(&status, 1, 2, *size));
        MPI_Mrecv(blank(*size), *size, MPI_BYTE, &message, &status);
        CHECK(describes(&status, 1, 2, *size) && holds(2, *size));
    }
}

static void cancel(void) {
    for (int any = 0; any < 2 && rank == 0; any++) {
        MPI_Request request;
        MPI_Status status;
        int cancelled;
        MPI_Irecv(in, 8, MPI_BYTE, any ? MPI_ANY_SOURCE : 1, 9, WORLD, &request);
        MPI_Cancel(&request), MPI_Wait(&request, &status), MPI_Test_cancelled(&status, &cancelled);
        CHECK(cancelled);
    }
    MPI_Barrier(WORLD);
    if (rank == 1) send(9, 8, 0, 9);
    if (rank == 0) expect(9, 8, 1, 9);
}

// Blocks of doubles with a gap of one, sent as such and received packed, and then the other way.
// MPICH receives long blocks through a scatter list.
static void derived(void) {
    static const int SHAPES[][2] = {{2, 3}, {1000, 3}, {100000, 3}, {64, 4096}};
    for (int shape = 0; shape < 4 && rank < 2; shape++) {
        int blocks = SHAPES[shape][0], doubles = SHAPES[shape][1];
        int block = doubles * 8, stride = block + 8, span = blocks * stride;
        MPI_Datatype gapped;
        MPI_Type_vector(blocks, doubles, doubles + 1, MPI_DOUBLE, &gapped), MPI_Type_commit(&gapped);
        if (rank == 0) {
            MPI_Send(fill(shape, span), 1, gapped, 1, 1, WORLD);
            MPI_Recv(blank(span), 1, gapped, 1, 2, WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < span; i++) CHECK(in[i] == (i % stride < block ? out[i] : UNTOUCHED));
        } else {
            MPI_Recv(blank(span), blocks * doubles, MPI_DOUBLE, 0, 1, WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < blocks * block; i++) CHECK(in[i] == byte_at(shape, i / block * stride + i % block));
            MPI_Send(in, blocks * doubles, MPI_DOUBLE, 0, 2, WORLD);
        }
        MPI_Type_free(&gapped);
    }
}

static void one_sided(void) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    unsigned char *exposed;
    MPI_Win window;
    MPI_Win_allocate(MOST, 1, MPI_INFO_NULL, WORLD, &exposed, &window);
    EACH(size) {
        MPI_Win_fence(0, window);
        MPI_Put(fill(rank + *size, *size), *size, MPI_BYTE, next, 0, *size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        memcpy(blank(*size), exposed, *size);
        CHECK(holds(previous + *size, *size));
        MPI_Get(blank(*size), *size, MPI_BYTE, next, 0, *size, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(holds(rank + *size, *size));
    }
    MPI_Win_free(&window);
}

static void both_send_first(void) {
    if (rank < 2) send(rank, 192 << 10, !rank, 1), expect(!rank, 192 << 10, !rank, 1);
}

// Rank 4 makes no MPI call until rank 1's send has returned. Among eight ranks, these two do not
// meet in the exchange that starts MPICH.
static void receiver_sleeps(void) {
    if (rank == 4) {
        CHECK(mkdir("asleep", 0700) == 0);
        while (access("sent", F_OK)) usleep(1000);
        expect(1, 8, 1, 1);
    } else if (rank == 1) {
        while (access("asleep", F_OK)) usleep(1000);
        send(1, 8, 4, 1);
        CHECK(mkdir("sent", 0700) == 0);
    }
}

enum { THREADS = 3, ROUNDS = 4, WINDOW = 250, LONG = 400000 };

// Each window has one long message. Windows keep the threads in the library together, and spare
// them a wait for the processor at each message.
static void *exchange(void *number) {
    int tag = (long)number;
    unsigned char *sent = malloc(LONG + WINDOW), *received = malloc(LONG + WINDOW);
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Request requests[2 * WINDOW];
        for (int i = 0; i < LONG + WINDOW; i++) sent[i] = byte_at(rank + 2 * tag + round, i);
        for (int i = 0; i < WINDOW; i++) {
            int size = i == WINDOW - 1 ? LONG + 1 : 1;
            MPI_Irecv(received + i, size, MPI_BYTE, !rank, tag, WORLD, &requests[2 * i]);
            MPI_Isend(sent + i, size, MPI_BYTE, !rank, tag, WORLD, &requests[2 * i + 1]);
        }
        MPI_Waitall(2 * WINDOW, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < LONG + WINDOW; i++) CHECK(received[i] == byte_at(!rank + 2 * tag + round, i));
    }
    free(sent), free(received);
    return NULL;
}

static void threads(void) {
    pthread_t all[THREADS];
    for (long i = 0; i < THREADS; i++) CHECK(pthread_create(&all[i], NULL, exchange, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(all[i], NULL);
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    static const struct { const char *name; void (*run)(void); } CASES[] = {
        CASE(sizes), CASE(any_source), CASE(any_source_from_self), CASE(synchronous),
        CASE(truncation), CASE(probe), CASE(cancel), CASE(derived), CASE(one_sided),
        CASE(both_send_first), CASE(receiver_sleeps), CASE(threads), {NULL, NULL},
    };
    int wanted = argc > 1 && !strcmp(argv[1], "threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, granted;
    MPI_Init_thread(&argc, &argv, wanted, &granted);
    CHECK(granted >= wanted);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    for (int i = 1; i < argc; i++) {
        int at = 0;
        while (CASES[at].name && strcmp(CASES[at].name, argv[i])) at++;
        CHECK(CASES[at].name);
        CASES[at].run();
        MPI_Barrier(WORLD);
        if (rank == 0) printf("%s passed\n", argv[i]), fflush(stdout);
    }
    return MPI_Finalize();
}
