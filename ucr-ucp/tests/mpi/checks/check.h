// What the checks share. Each file holds the cases of one topic.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE_NAME__, __LINE__, #condition))
#define EACH(size) for (const int *size = SIZES; *size >= 0; size++)
#define COUNT(array) ((int)(sizeof array / sizeof *array))
#define WORLD MPI_COMM_WORLD

// Defines a function that every rank runs if the command line names it.
#define CASE(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

enum { MOST = 6 << 20, UNTOUCHED = 0xff };

// Sizes on both sides of each change of protocol, and then -1.
extern const int SIZES[];
extern int rank, ranks;
extern const char *program;
extern unsigned char out[MOST], in[MOST];

void add_case(const char *name, void (*run)(void));
_Noreturn void fail(const char *file, int line, const char *condition);

// A pattern that differs by seed, and is never UNTOUCHED.
static inline unsigned char byte_at(int seed, int index) { return (seed * 31u + index + (index >> 12)) % 251; }

// Puts a pattern in `out`, and returns that.
void *fill(int seed, int size);
// Makes `in` UNTOUCHED up to a byte past the size, and returns it.
void *blank(int size);
// Whether `in` has the pattern, and nothing behind it.
int holds(int seed, int size);
int describes(MPI_Status *status, int source, int tag, int size);

void send_pattern(int seed, int size, int to, int tag);
void expect(int seed, int size, int from, int tag);

// Ranks signal through files in $TMPDIR where they must make no MPI call. A signal is taken once.
void give_signal(const char *name);
void take_signal(const char *name);
