// MPI_THREAD_MULTIPLE, which the program asks for if its first case starts with "threads".
#include "check.h"

#include <pthread.h>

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

static void in_threads(void *(*work)(void *)) {
    pthread_t all[THREADS];
    for (long i = 0; i < THREADS; i++) CHECK(pthread_create(&all[i], NULL, work, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(all[i], NULL);
}

CASE(threads) { in_threads(exchange); }

// A token goes through every thread of both ranks, so each send is made while the other threads of
// its rank wait in the library.
static void *relay(void *number) {
    int tag = (long)number, token = 0, first = rank == 0 && tag == 0, last = rank == 1 && tag == THREADS - 1;
    if (!first) MPI_Recv(&token, 1, MPI_INT, !rank, tag, WORLD, MPI_STATUS_IGNORE);
    CHECK(token++ == 2 * tag + rank);
    if (!last) MPI_Ssend(&token, 1, MPI_INT, !rank, tag + rank, WORLD);
    return NULL;
}

CASE(threads_block) { in_threads(relay); }

enum { CONTESTED = 10 * THREADS, CONTESTED_STEP = 9001 };
static _Atomic int times_received[CONTESTED];

static void *take_contested(void *unused) {
    unsigned char *received = malloc(CONTESTED * CONTESTED_STEP);
    for (int taken = 0; taken < CONTESTED / THREADS; taken++) {
        MPI_Message message;
        MPI_Status status;
        MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
        int tag = status.MPI_TAG, size = tag * CONTESTED_STEP;
        MPI_Mrecv(received, size, MPI_BYTE, &message, &status);
        CHECK(describes(&status, 1, tag, size) && times_received[tag]++ == 0);
        for (int i = 0; i < size; i++) CHECK(received[i] == byte_at(tag, i));
    }
    free(received);
    return unused;
}

// Each message goes to exactly one of the threads that probe for any.
CASE(threads_probe) {
    if (rank == 0) in_threads(take_contested);
    for (int tag = 0; tag < CONTESTED && rank == 1; tag++) send_pattern(tag, tag * CONTESTED_STEP, 0, tag);
}
