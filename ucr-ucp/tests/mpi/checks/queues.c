// Polling for a message that was sent after many others, which nobody has received yet.
#include "check.h"

static void probe_behind(int count, int size) {
    if (rank == 0) {
        MPI_Request *requests = malloc(count * sizeof *requests);
        fill(1, size);
        for (int i = 0; i < count; i++) MPI_Isend(out, size, MPI_BYTE, 1, 1, WORLD, &requests[i]);
        MPI_Send(&count, 1, MPI_INT, 1, 2, WORLD);
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
        free(requests);
    } else if (rank == 1) {
        int found = 0, sent;
        while (!found) MPI_Iprobe(0, 2, WORLD, &found, MPI_STATUS_IGNORE);
        MPI_Recv(&sent, 1, MPI_INT, 0, 2, WORLD, MPI_STATUS_IGNORE);
        CHECK(sent == count);
        for (int i = 0; i < count; i++) expect(1, size, 0, 1);
    }
}

CASE(probe_behind_short_messages) { probe_behind(100000, 8); }

// More than the defaults of UCR_EAGER_LIMIT and UCR_UNEXPECTED_LIMIT admit together. UCX has no limit.
CASE(probe_behind_very_many) { probe_behind(450000, 8); }

CASE(probe_behind_many_bytes) { probe_behind(600, 32 << 10); }

CASE(probe_behind_long_messages) { probe_behind(50, 300 << 10); }
