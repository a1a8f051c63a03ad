// Collectives, which every MPI builds from the library's messages.
#include "check.h"

CASE(allreduce) {
    static const int COUNTS[] = {1, 1000, 1 << 17};
    for (int at = 0; at < COUNT(COUNTS); at++) {
        int count = COUNTS[at];
        double *own = malloc(count * sizeof *own), *sum = calloc(count, sizeof *sum);
        for (int i = 0; i < count; i++) own[i] = (rank + 1.0) * (i + 1);
        MPI_Allreduce(own, sum, count, MPI_DOUBLE, MPI_SUM, WORLD);
        for (int i = 0; i < count; i++) CHECK(sum[i] == ranks * (ranks + 1) / 2.0 * (i + 1));
        free(own), free(sum);
    }
}

// Only rank 1 has something to give, and only rank 0 has room.
CASE(null_buffers) {
    int counts[ranks], offsets[ranks];
    for (int i = 0; i < ranks; i++) counts[i] = i == 1 ? 100 : 0, offsets[i] = 0;
    MPI_Bcast(NULL, 0, MPI_BYTE, 0, WORLD);
    MPI_Gatherv(rank == 1 ? fill(1, 100) : NULL, counts[rank], MPI_BYTE, rank == 0 ? blank(100) : NULL, counts,
                offsets, MPI_BYTE, 0, WORLD);
    if (rank == 0) CHECK(holds(1, 100));
}
