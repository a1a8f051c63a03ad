// Sends, receives and probes.
#include "check.h"

CASE(sizes) {
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    EACH(size) {
        MPI_Request request;
        if (rank == 0) send_pattern(*size, *size, 1, 1), expect(-*size, *size, 1, 2);
        if (rank == 1) expect(*size, *size, 0, 1), send_pattern(-*size, *size, 0, 2);
        MPI_Irecv(blank(*size), *size, MPI_BYTE, previous, 3, WORLD, &request);
        send_pattern(rank, *size, next, 3);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(holds(previous, *size));
        MPI_Isend(fill(4, *size), *size, MPI_BYTE, rank, 4, WORLD, &request);
        expect(4, *size, rank, 4);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Sendrecv(NULL, 0, MPI_BYTE, next, 5, NULL, 0, MPI_BYTE, previous, 5, WORLD, MPI_STATUS_IGNORE);
}

CASE(any_source) {
    int next[ranks], total = 0;
    memset(next, 0, sizeof next);
    EACH(size) {
        if (rank != 0) send_pattern(rank, *size, 0, size - SIZES);
        total += ranks - 1;
    }
    while (rank == 0 && total--) {
        MPI_Status status;
        MPI_Recv(blank(MOST - 1), MOST, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        int from = status.MPI_SOURCE, index = next[from]++;
        CHECK(describes(&status, from, index, SIZES[index]) && holds(from, SIZES[index]));
    }
}

CASE(any_source_from_self) {
    MPI_Request request;
    MPI_Status status;
    MPI_Irecv(blank(8), 8, MPI_BYTE, MPI_ANY_SOURCE, 1, WORLD, &request);
    send_pattern(1, 8, rank, 1);
    MPI_Wait(&request, &status);
    CHECK(describes(&status, rank, 1, 8) && holds(1, 8));
}

// The round trip comes after the message, so that has arrived, unmatched, when the request is tested.
CASE(synchronous) {
    EACH(size) {
        if (rank == 0) {
            MPI_Request request;
            int done;
            MPI_Issend(fill(1, *size), *size, MPI_BYTE, 1, 1, WORLD, &request);
            send_pattern(0, 0, 1, 2), expect(0, 0, 1, 2);
            MPI_Test(&request, &done, MPI_STATUS_IGNORE);
            CHECK(!done);
            send_pattern(0, 0, 1, 3);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
            MPI_Ssend(fill(4, *size), *size, MPI_BYTE, 1, 4, WORLD);
        } else if (rank == 1) {
            expect(0, 0, 0, 2), send_pattern(0, 0, 0, 2), expect(0, 0, 0, 3);
            expect(1, *size, 0, 1), expect(4, *size, 0, 4);
        }
    }
}

// Each size is received with its source and with any, posted before it is sent and after it arrives.
CASE(truncation) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    EACH(size) for (int way = 0; way < 4 && *size > 0; way++) {
        int room = *size / 2, from = way & 1 ? MPI_ANY_SOURCE : 1, early = way & 2, error;
        MPI_Request request;
        MPI_Status status;
        if (rank == 1) expect(0, 0, 0, 6), send_pattern(1, *size, 0, 7), send_pattern(2, *size, 0, 7);
        if (rank != 0) continue;
        blank(room);
        if (early) MPI_Irecv(in, room, MPI_BYTE, from, 7, WORLD, &request);
        send_pattern(0, 0, 1, 6);
        if (!early) MPI_Probe(1, 7, WORLD, MPI_STATUS_IGNORE);
        error = early ? MPI_Wait(&request, &status) : MPI_Recv(in, room, MPI_BYTE, from, 7, WORLD, &status);
        MPI_Error_class(error, &error);
        CHECK(error == MPI_ERR_TRUNCATE && in[room] == UNTOUCHED);
        CHECK(status.MPI_SOURCE == 1 && status.MPI_TAG == 7);
        expect(2, *size, 1, 7);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

CASE(probe) {
    EACH(size) {
        MPI_Status status;
        MPI_Message message;
        int found;
        if (rank == 1) send_pattern(1, *size, 0, 1), send_pattern(2, *size, 0, 2);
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

CASE(cancel) {
    for (int any = 0; any < 2 && rank == 0; any++) {
        MPI_Request request;
        MPI_Status status;
        int cancelled;
        MPI_Irecv(in, 8, MPI_BYTE, any ? MPI_ANY_SOURCE : 1, 9, WORLD, &request);
        MPI_Cancel(&request), MPI_Wait(&request, &status), MPI_Test_cancelled(&status, &cancelled);
        CHECK(cancelled);
    }
    MPI_Barrier(WORLD);
    if (rank == 1) send_pattern(9, 8, 0, 9);
    if (rank == 0) expect(9, 8, 1, 9);
}
