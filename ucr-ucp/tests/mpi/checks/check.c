#include "check.h"

#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

const int SIZES[] = {0, 1, 8, 57, 1000, 8192, 65535, 65536, 262144, 1048577, 5 << 20, -1};
unsigned char out[MOST], in[MOST];

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "rank %d, %s:%d: %s\n", rank, file, line, condition);
    exit(1);
}

void *fill(int seed, int size) {
    for (int i = 0; i < size; i++) out[i] = byte_at(seed, i);
    return out;
}

void *blank(int size) { return memset(in, UNTOUCHED, size + 1); }

int holds(int seed, int size) {
    for (int i = 0; i < size; i++)
        if (in[i] != byte_at(seed, i)) return 0;
    return in[size] == UNTOUCHED;
}

int describes(MPI_Status *status, int source, int tag, int size) {
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return status->MPI_SOURCE == source && status->MPI_TAG == tag && count == size;
}

void send_pattern(int seed, int size, int to, int tag) { MPI_Send(fill(seed, size), size, MPI_BYTE, to, tag, WORLD); }

void expect(int seed, int size, int from, int tag) {
    MPI_Status status;
    MPI_Recv(blank(size), size + 1, MPI_BYTE, from, tag, WORLD, &status);
    CHECK(describes(&status, from, tag, size) && holds(seed, size));
}

static const char *path_of(const char *signal) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("TMPDIR"), signal);
    return path;
}

void give_signal(const char *name) { CHECK(mkdir(path_of(name), 0700) == 0); }

void take_signal(const char *name) {
    while (rmdir(path_of(name))) usleep(1000);
}
