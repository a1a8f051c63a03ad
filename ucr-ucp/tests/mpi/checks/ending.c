// Jobs that end untidily. Only other cases of this file may follow these.
#include "check.h"

#include <signal.h>

static void abandon_send(int size) {
    MPI_Request request;
    MPI_Isend(out, size, MPI_BYTE, !rank, 1, WORLD, &request);
    MPI_Request_free(&request);
    MPI_Probe(!rank, 1, WORLD, MPI_STATUS_IGNORE);
}

// MPICH makes an error of this one, unless another request of the communicator is still pending.
CASE(unmatched_short) { abandon_send(8); }

CASE(unmatched_long) { abandon_send(5 << 20); }

CASE(unmatched_receive) {
    MPI_Request request;
    MPI_Irecv(in, 8, MPI_BYTE, !rank, 2, WORLD, &request);
    MPI_Request_free(&request);
}

// Rank 1 dies while rank 0 waits for it to take a long message.
CASE(rank_killed) {
    if (rank == 0) send_pattern(1, 5 << 20, 1, 1);
    if (rank == 1) MPI_Probe(0, 1, WORLD, MPI_STATUS_IGNORE), raise(SIGKILL);
}
