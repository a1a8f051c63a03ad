// Sends that must end before their receives are posted. MPI does not promise that, but UCX does it.
#include "check.h"

static void both_send(int count, int size) {
    for (int i = 0; i < count && rank < 2; i++) send_pattern(i + rank, size, !rank, 1);
    for (int i = 0; i < count && rank < 2; i++) expect(i + !rank, size, !rank, 1);
}

CASE(both_send_first) { both_send(1, 4000); }

// 20 MB in each direction are more than a ring holds, and more than UCR_EAGER_LIMIT's default.
CASE(both_send_many_first) { both_send(20000, 1000); }

CASE(both_send_192k_first) { both_send(4, 192 << 10); }

CASE(send_to_self_first) { send_pattern(1, 4000, rank, 1), expect(1, 4000, rank, 1); }

CASE(receive_in_reverse) {
    for (int tag = 0; tag < 100 && rank == 0; tag++) send_pattern(tag, 40 * tag, 1, tag);
    MPI_Barrier(WORLD);
    for (int tag = 99; tag >= 0 && rank == 1; tag--) expect(tag, 40 * tag, 0, tag);
}

// Rank 4 makes no MPI call until rank 1's send has returned. Among eight ranks, these two do not
// meet in the exchange that starts MPICH.
CASE(receiver_sleeps) {
    if (rank == 4) give_signal("asleep"), take_signal("sent"), expect(1, 8, 1, 1);
    if (rank == 1) take_signal("asleep"), send_pattern(1, 8, 4, 1), give_signal("sent");
}
