// Puts, gets and atomics on every flavour of window, in every kind of epoch.
#include "window.h"

// Transfers start at an odd offset, and the longest is above every threshold.
enum { OFFSET = 3, LONGEST = (1 << 20) + 1, WINDOW_SIZE = LONGEST + 63 };

static void put_then_get(window *it, epoch kind, int size) {
    int target = next_rank(), seed = size + kind;
    memset(it->memory, UNTOUCHED, OFFSET + size + 1);
    begin_epoch(it, kind);
    MPI_Put(fill(seed + rank, size), size, MPI_BYTE, target, it->starts[target] + OFFSET, size, MPI_BYTE, it->handle);
    end_epoch(it, kind);
    memcpy(in, it->memory + OFFSET, size + 1);
    CHECK(holds(seed + previous_rank(), size) && it->memory[OFFSET - 1] == UNTOUCHED);
    begin_epoch(it, kind);
    MPI_Get(blank(size), size, MPI_BYTE, target, it->starts[target] + OFFSET, size, MPI_BYTE, it->handle);
    end_epoch(it, kind);
    CHECK(holds(seed + rank, size));
}

static void update(window *it, epoch kind) {
    enum { TERMS = 1000 };
    struct cells { long added, swapped, kept; int narrow, neighbour; double sums[TERMS]; };
    struct cells *own = (struct cells *)it->memory, given = {5, 21, 31, -7, 0, {0}}, before = {0};
    int target = next_rank();
    long expected = 20;
    *own = (struct cells){10, 20, 30, 40, 50, {0}};
    for (int i = 0; i < TERMS; i++) own->sums[i] = i, given.sums[i] = rank + 0.5;
#define AT(field) target, it->starts[target] + ((char *)&own->field - (char *)own)
    begin_epoch(it, kind);
    MPI_Fetch_and_op(&given.added, &before.added, MPI_LONG, AT(added), MPI_SUM, it->handle);
    MPI_Fetch_and_op(&given.narrow, &before.narrow, MPI_INT, AT(narrow), MPI_REPLACE, it->handle);
    MPI_Compare_and_swap(&given.swapped, &expected, &before.swapped, MPI_LONG, AT(swapped), it->handle);
    MPI_Compare_and_swap(&given.kept, &expected, &before.kept, MPI_LONG, AT(kept), it->handle);
    MPI_Accumulate(given.sums, TERMS, MPI_DOUBLE, AT(sums), TERMS, MPI_DOUBLE, MPI_SUM, it->handle);
    end_epoch(it, kind);
    CHECK(before.added == 10 && before.swapped == 20 && before.kept == 30 && before.narrow == 40);
    CHECK(own->added == 15 && own->swapped == 21 && own->kept == 30 && own->narrow == -7 && own->neighbour == 50);
    for (int i = 0; i < TERMS; i++) CHECK(own->sums[i] == i + previous_rank() + 0.5);
}

// All ranks draw tickets from rank 0, itself included, and no ticket may be drawn twice.
static void draw_tickets(window *it) {
    enum { DRAWS = 20 };
    long one = 1, ticket, own = 0, all, drawn = DRAWS * ranks;
    memset(it->memory, 0, sizeof ticket);
    begin_epoch(it, LOCK_ALL);
    for (int i = 0; i < DRAWS; i++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, it->starts[0], MPI_SUM, it->handle);
        MPI_Win_flush(0, it->handle);
        own += ticket;
    }
    end_epoch(it, LOCK_ALL);
    MPI_Allreduce(&own, &all, 1, MPI_LONG, MPI_SUM, WORLD);
    CHECK(all == drawn * (drawn - 1) / 2 && (rank != 0 || *(long *)it->memory == drawn));
}

// Rank 0 puts to rank 1 and reads it back, in an epoch that it has opened.
static void reach_rank_one(window *it) {
    MPI_Put(fill(9, LONGEST), LONGEST, MPI_BYTE, 1, it->starts[1], LONGEST, MPI_BYTE, it->handle);
    MPI_Win_flush(1, it->handle);
    MPI_Get(blank(LONGEST), LONGEST, MPI_BYTE, 1, it->starts[1], LONGEST, MPI_BYTE, it->handle);
    MPI_Win_flush(1, it->handle);
    CHECK(holds(9, LONGEST));
}

static void check_reached(window *it) {
    memcpy(blank(LONGEST), it->memory, LONGEST);
    CHECK(holds(9, LONGEST));
}

static void target_in_barrier(window *it) {
    if (rank == 0) {
        take_signal("entering");
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, it->handle), reach_rank_one(it), MPI_Win_unlock(1, it->handle);
    }
    if (rank == 1) give_signal("entering");
    MPI_Barrier(WORLD);
    if (rank == 1) check_reached(it);
}

static void use_window(flavour flavour) {
    window it = open_window(flavour, WINDOW_SIZE);
    for (epoch kind = 0; kind < EPOCH_KINDS; kind++) {
        put_then_get(&it, kind, 8), put_then_get(&it, kind, 20001), put_then_get(&it, kind, LONGEST);
        update(&it, kind);
    }
    draw_tickets(&it);
    target_in_barrier(&it);
    close_window(&it);
}

CASE(created_window) { use_window(CREATED); }
CASE(allocated_window) { use_window(ALLOCATED); }
CASE(dynamic_window) { use_window(DYNAMIC); }
CASE(shared_window) { use_window(SHARED); }

// MPICH counts ranks that use UCX as being on different nodes, so a portable program asks first.
CASE(node_window) {
    MPI_Comm node;
    MPI_Win handle;
    MPI_Aint size;
    int own, members, unit, *memory, *theirs;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &own), MPI_Comm_size(node, &members);
    MPI_Win_allocate_shared(sizeof *memory, 1, MPI_INFO_NULL, node, &memory, &handle);
    MPI_Win_shared_query(handle, (own + 1) % members, &size, &unit, &theirs);
    MPI_Win_fence(0, handle), *theirs = 100 + own, MPI_Win_fence(0, handle);
    CHECK(*memory == 100 + (own + members - 1) % members);
    MPI_Win_free(&handle), MPI_Comm_free(&node);
}

// The least that shows puts and gets at work, for slow machines.
CASE(put_and_get) {
    window it = open_window(CREATED, WINDOW_SIZE);
    put_then_get(&it, FENCE, 8), put_then_get(&it, FENCE, LONGEST);
    close_window(&it);
}

// Rank 1 makes no MPI call until rank 0's transfers have ended. An MPI may take the lock by
// messages, so that is taken, and used once, beforehand.
static void target_computes(flavour flavour) {
    window it = open_window(flavour, WINDOW_SIZE);
    begin_epoch(&it, LOCK_ALL);
    if (rank == 0) MPI_Get(in, 1, MPI_BYTE, 1, it.starts[1], 1, MPI_BYTE, it.handle), MPI_Win_flush(1, it.handle);
    MPI_Barrier(WORLD);
    if (rank == 0) take_signal("computing"), reach_rank_one(&it), give_signal("reached");
    if (rank == 1) give_signal("computing"), take_signal("reached"), check_reached(&it);
    end_epoch(&it, LOCK_ALL);
    close_window(&it);
}

CASE(allocated_window_of_busy_target) { target_computes(ALLOCATED); }
CASE(created_window_of_busy_target) { target_computes(CREATED); }

// First no rank has memory, and then only rank 1. Transfers of nothing name no buffer, but in a
// dynamic window Open MPI wants their target to be attached.
CASE(empty_windows) {
    for (flavour flavour = CREATED; flavour <= DYNAMIC; flavour++)
        for (int size = flavour == DYNAMIC ? 8 : 0; size <= 8; size += 8) {
            window it = open_window(flavour, rank == 1 ? size : 0);
            begin_epoch(&it, FENCE);
            MPI_Put(NULL, 0, MPI_BYTE, 1, it.starts[1], 0, MPI_BYTE, it.handle);
            MPI_Get(NULL, 0, MPI_BYTE, 1, it.starts[1], 0, MPI_BYTE, it.handle);
            if (rank == 0) MPI_Put(fill(1, size), size, MPI_BYTE, 1, it.starts[1], size, MPI_BYTE, it.handle);
            end_epoch(&it, FENCE);
            if (rank == 1 && size) CHECK(!memcmp(it.memory, fill(1, size), size));
            close_window(&it);
        }
}
