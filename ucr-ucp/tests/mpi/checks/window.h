// A window of any flavour, and the epochs in which the ranks of a ring reach it.
#include "check.h"

typedef enum { CREATED, ALLOCATED, DYNAMIC, SHARED } flavour;
typedef enum { FENCE, LOCK, LOCK_ALL, POST_START, EPOCH_KINDS } epoch;

typedef struct {
    MPI_Win handle;
    flavour flavour;
    unsigned char *memory;
    // The displacement at which each rank's memory starts.
    MPI_Aint *starts;
} window;

static inline int next_rank(void) { return (rank + 1) % ranks; }
static inline int previous_rank(void) { return (rank + ranks - 1) % ranks; }

// The memory is zero. With a size of 0 it is null, if the flavour leaves the choice.
window open_window(flavour flavour, int size);
void close_window(window *it);

// Between the two, each rank may reach the next. Outside, it may load and store its own memory.
void begin_epoch(window *it, epoch kind);
void end_epoch(window *it, epoch kind);
