#include "window.h"

window open_window(flavour flavour, int size) {
    window it = {.flavour = flavour, .starts = malloc(ranks * sizeof(MPI_Aint))};
    MPI_Aint start = 0;
    if (size && (flavour == CREATED || flavour == DYNAMIC)) it.memory = malloc(size);
    if (flavour == CREATED) MPI_Win_create(it.memory, size, 1, MPI_INFO_NULL, WORLD, &it.handle);
    if (flavour == ALLOCATED) MPI_Win_allocate(size, 1, MPI_INFO_NULL, WORLD, &it.memory, &it.handle);
    if (flavour == SHARED) MPI_Win_allocate_shared(size, 1, MPI_INFO_NULL, WORLD, &it.memory, &it.handle);
    if (flavour == DYNAMIC) MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &it.handle);
    if (flavour == DYNAMIC && size) MPI_Win_attach(it.handle, it.memory, size), MPI_Get_address(it.memory, &start);
    if (size) memset(it.memory, 0, size);
    MPI_Allgather(&start, 1, MPI_AINT, it.starts, 1, MPI_AINT, WORLD);
    return it;
}

void close_window(window *it) {
    MPI_Barrier(WORLD);
    if (it->flavour == DYNAMIC && it->memory) MPI_Win_detach(it->handle, it->memory);
    MPI_Win_free(&it->handle);
    if (it->flavour == CREATED || it->flavour == DYNAMIC) free(it->memory);
    free(it->starts);
}

static MPI_Group group_of(int member) {
    MPI_Group all, one;
    MPI_Comm_group(WORLD, &all), MPI_Group_incl(all, 1, &member, &one), MPI_Group_free(&all);
    return one;
}

void begin_epoch(window *it, epoch kind) {
    if (kind == FENCE) MPI_Win_fence(MPI_MODE_NOPRECEDE, it->handle);
    if (kind == LOCK || kind == LOCK_ALL) MPI_Barrier(WORLD);
    if (kind == LOCK) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next_rank(), 0, it->handle);
    if (kind == LOCK_ALL) MPI_Win_lock_all(0, it->handle);
    if (kind == POST_START) {
        MPI_Group origin = group_of(previous_rank()), target = group_of(next_rank());
        MPI_Win_post(origin, 0, it->handle), MPI_Win_start(target, 0, it->handle);
        MPI_Group_free(&origin), MPI_Group_free(&target);
    }
}

void end_epoch(window *it, epoch kind) {
    if (kind == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, it->handle);
    if (kind == LOCK) MPI_Win_unlock(next_rank(), it->handle);
    if (kind == LOCK_ALL) MPI_Win_unlock_all(it->handle);
    if (kind == LOCK || kind == LOCK_ALL) MPI_Barrier(WORLD);
    if (kind == POST_START) MPI_Win_complete(it->handle), MPI_Win_wait(it->handle);
}
