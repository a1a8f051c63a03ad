/* Each rank sends 1 MiB to the next, and checks what it gets. */
#include <mpi.h>

static int sent[1 << 18], received[1 << 18];

int main(int argc, char **argv) {
    int rank, size, count = sizeof sent / sizeof *sent;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    for (int i = 0; i < count; i++) sent[i] = i + rank;
    MPI_Sendrecv(sent, count, MPI_INT, next, 0, received, count, MPI_INT, previous, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++)
        if (received[i] != i + previous) MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
}
