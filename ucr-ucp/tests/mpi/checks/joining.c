// Processes that meet after MPI_Init, and so pass addresses through the launcher or a port name.
#include "check.h"

// Exchanges every size with the same rank on the other side, and then parts.
static void greet(MPI_Comm other, int side) {
    int own;
    MPI_Comm_rank(other, &own);
    EACH(size) {
        MPI_Sendrecv(fill(side, *size), *size, MPI_BYTE, own, 1, blank(*size), *size, MPI_BYTE, own, 1, other,
                     MPI_STATUS_IGNORE);
        CHECK(holds(!side, *size));
    }
    MPI_Comm_disconnect(&other);
}

// Starts as many children as there are ranks.
CASE(spawn) {
    MPI_Comm children;
    MPI_Comm_spawn(program, (char *[]){"spawned", NULL}, ranks, MPI_INFO_NULL, 0, WORLD, &children, MPI_ERRCODES_IGNORE);
    greet(children, 0);
}

CASE(spawned) {
    MPI_Comm parents;
    MPI_Comm_get_parent(&parents);
    greet(parents, 1);
}

CASE(connect_and_accept) {
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm other;
    if (rank == 0) MPI_Open_port(MPI_INFO_NULL, port);
    MPI_Bcast(port, sizeof port, MPI_CHAR, 0, WORLD);
    if (rank == 0) MPI_Comm_accept(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
    if (rank == 1) MPI_Comm_connect(port, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other);
    if (rank < 2) greet(other, rank);
    if (rank == 0) MPI_Close_port(port);
}
