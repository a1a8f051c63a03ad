/* Checks OpenSHMEM's operations, on the symmetric heap and on static data. Each process works on
 * the memory of the next one in a ring.
 *
 * usage: program mapped|remote      (whether shmem_ptr must reach the heap of another process) */
#include <shmem.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                 \
    do {                                                                                 \
        if (!(condition)) {                                                              \
            fprintf(stderr, "process %d, line %d: not %s\n", me, __LINE__, #condition); \
            exit(1);                                                                     \
        }                                                                                \
    } while (0)

enum { BYTES = 1 << 20, ROUNDS = 50, MOST_PROCESSES = 16 };

struct symmetric {
    unsigned char bytes[BYTES + 2];
    uint32_t words32[3];
    uint64_t words64[3];
    long flag, counter;
    long values[64], results[64];
};

static int me, processes, next, previous;
static unsigned char local[BYTES + 2];
/* OSHMEM derives a lock's home from its address, and those of static data differ by process. */
static long *heap_lock;

static unsigned char pattern(int owner, size_t index) { return 1 + (index + 37 * owner) % 251; }

static void fill(unsigned char *bytes, size_t size) {
    for (size_t index = 0; index < size; index++) bytes[index] = pattern(me, index);
}

/* The data starts at the second byte, so that it is unaligned and has a guard on each side. */
static void expect_guarded(const unsigned char *bytes, size_t size, int owner) {
    CHECK(bytes[0] == 0 && bytes[size + 1] == 0);
    for (size_t index = 0; index < size; index++) CHECK(bytes[index + 1] == pattern(owner, index));
}

static void put_and_get(struct symmetric *s) {
    static const size_t sizes[] = {0, 1, 7, 64, 4097, 70001, BYTES};
    for (size_t step = 0; step < sizeof sizes / sizeof *sizes; step++) {
        for (int blocking = 0; blocking < 2; blocking++) {
            size_t size = sizes[step];
            memset(s->bytes, 0, size + 2);
            fill(local, size);
            shmem_barrier_all();
            (blocking ? shmem_putmem : shmem_putmem_nbi)(s->bytes + 1, local, size, next);
            if (!blocking) shmem_quiet();
            /* The source may be reused at once, although the data need not have arrived. */
            memset(local, 0, size + 2);
            shmem_barrier_all();
            expect_guarded(s->bytes, size, previous);
            (blocking ? shmem_getmem : shmem_getmem_nbi)(local + 1, s->bytes + 1, size, next);
            if (!blocking) shmem_quiet();
            expect_guarded(local, size, me);
            shmem_barrier_all();
        }
    }
}

static void to_itself(struct symmetric *s) {
    shmem_long_p(&s->counter, 40, me);
    shmem_quiet();
    CHECK(shmem_long_atomic_fetch_add(&s->counter, 2, me) == 40);
    CHECK(shmem_long_g(&s->counter, me) == 42);
}

static void strided(struct symmetric *s) {
    long source[32], back[32] = {0};
    for (int index = 0; index < 32; index++) source[index] = 100 * me + index + 1;
    shmem_long_iput(s->values, source, 3, 2, 16, next);
    shmem_barrier_all();
    for (int index = 0; index < 48; index++)
        CHECK(s->values[index] == (index % 3 ? 0 : 100 * previous + index / 3 * 2 + 1));
    shmem_long_iget(back, s->values, 2, 3, 16, next);
    for (int index = 0; index < 32; index++) CHECK(back[index] == (index % 2 ? 0 : source[index]));
}

/* `top` is the highest bit, and the words on each side show an operation of the wrong width. */
#define ATOMICS(name, type, bits)                                                    \
    static void atomics##bits(struct symmetric *s) {                                 \
        type *word = (type *)&s->words##bits[1], top = (type)1 << (bits - 1);        \
        shmem_##name##_atomic_set(word, -1, next);                                   \
        shmem_quiet();                                                               \
        CHECK(shmem_##name##_atomic_fetch(word, next) == (type)-1);                  \
        CHECK(shmem_##name##_atomic_fetch_inc(word, next) == (type)-1);              \
        CHECK(shmem_##name##_atomic_fetch_add(word, top + 5, next) == 0);            \
        CHECK(shmem_##name##_atomic_compare_swap(word, 5, 9, next) == top + 5);      \
        CHECK(shmem_##name##_atomic_compare_swap(word, top + 5, 9, next) == top + 5); \
        CHECK(shmem_##name##_atomic_swap(word, top | 0xf0, next) == 9);              \
        CHECK(shmem_##name##_atomic_fetch_and(word, 0x3c, next) == (top | 0xf0));    \
        CHECK(shmem_##name##_atomic_fetch_or(word, 0x11, next) == 0x30);             \
        CHECK(shmem_##name##_atomic_fetch_xor(word, top | 0x03, next) == 0x31);      \
        shmem_##name##_atomic_inc(word, next);                                       \
        shmem_##name##_atomic_add(word, 0x100, next);                                \
        shmem_fence();                                                               \
        shmem_##name##_atomic_and(word, ~(type)0x0a, next);                          \
        shmem_fence();                                                               \
        shmem_##name##_atomic_or(word, 0x1001, next);                                \
        shmem_fence();                                                               \
        shmem_##name##_atomic_xor(word, 0x0110, next);                               \
        shmem_barrier_all();                                                         \
        CHECK(word[-1] == 0 && word[0] == (top | 0x1021) && word[1] == 0);           \
    }
ATOMICS(uint, unsigned int, 32)
ATOMICS(ulong, unsigned long, 64)

/* The owner of the counter takes part, so its own atomics must exclude those of the others. */
static void contended_counter(struct symmetric *s) {
    long sum = 0, tickets = (long)ROUNDS * processes;
    for (int round = 0; round < ROUNDS; round++) sum += shmem_long_atomic_fetch_inc(&s->counter, 0);
    shmem_long_atomic_add(&s->flag, sum, 0);
    shmem_barrier_all();
    if (me == 0) CHECK(s->counter == tickets && s->flag == tickets * (tickets - 1) / 2);
}

static void locks(struct symmetric *s) {
    for (int round = 0; round < ROUNDS; round++) {
        shmem_set_lock(heap_lock);
        shmem_long_p(&s->counter, shmem_long_g(&s->counter, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(heap_lock);
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(&s->counter, 0) == (long)ROUNDS * processes);
}

/* A small put must not overtake the large one before the fence. */
static void fence_and_wait(struct symmetric *s) {
    fill(local, BYTES);
    shmem_putmem_nbi(s->bytes + 1, local, BYTES, next);
    shmem_fence();
    shmem_long_p(&s->flag, 1, next);
    shmem_long_wait_until(&s->flag, SHMEM_CMP_EQ, 1);
    CHECK(s->bytes[BYTES] == pattern(previous, BYTES - 1));
    expect_guarded(s->bytes, BYTES, previous);
}

static void use_context(shmem_ctx_t context, long *word) {
    shmem_ctx_long_p(context, word, me + 1, next);
    shmem_ctx_fence(context);
    CHECK(shmem_ctx_long_atomic_fetch_add(context, word, 100, next) == me + 1);
    shmem_ctx_quiet(context);
    CHECK(shmem_ctx_long_g(context, word, next) == me + 101);
}

/* Each context is a worker of its own, which uses the memory that the first one has mapped. */
static void contexts(struct symmetric *s) {
    static const long options[] = {0, SHMEM_CTX_PRIVATE, SHMEM_CTX_SERIALIZED};
    for (int index = 0; index < 3; index++) {
        shmem_ctx_t context;
        CHECK(shmem_ctx_create(options[index], &context) == 0);
        use_context(context, &s->values[index]);
        shmem_barrier_all();
        CHECK(s->values[index] == previous + 101);
        shmem_ctx_destroy(context);
    }
}

static void collectives(struct symmetric *s) {
    static long sync[SHMEM_SYNC_SIZE], work[SHMEM_REDUCE_MIN_WRKDATA_SIZE + 1];
    for (int index = 0; index < SHMEM_SYNC_SIZE; index++) sync[index] = SHMEM_SYNC_VALUE;
    for (int index = 0; index < processes; index++) s->values[index] = 100 * me + index + 1;
    shmem_barrier_all();
    shmem_broadcast64(s->results, s->values, 2, 1, 0, 0, processes, sync);
    if (me != 1) CHECK(s->results[0] == 101 && s->results[1] == 102);
    shmem_barrier_all();
    shmem_long_sum_to_all(s->results, s->values, 1, 0, 0, processes, work, sync);
    CHECK(s->results[0] == 50 * processes * (processes - 1) + processes);
    shmem_barrier_all();
    shmem_fcollect64(s->results, s->values, 1, 0, 0, processes, sync);
    for (int index = 0; index < processes; index++) CHECK(s->results[index] == 100 * index + 1);
    shmem_barrier_all();
    shmem_alltoall64(s->results, s->values, 1, 0, 0, processes, sync);
    for (int index = 0; index < processes; index++)
        CHECK(s->results[index] == 100 * index + me + 1);
}

static void pointers(struct symmetric *heap, int mapped) {
    long *theirs = shmem_ptr(&heap->flag, next);
    CHECK(shmem_ptr(&heap->flag, me) == &heap->flag);
    CHECK((theirs != NULL) == mapped);
    if (!mapped) return;
    *theirs = me + 1000;
    shmem_barrier_all();
    CHECK(heap->flag == previous + 1000);
}

#define RUN(check)                                                           \
    for (int place = 0; place < 2; place++) {                                \
        if (me == 0) printf("%s, %s\n", #check, place ? "static" : "heap"); \
        memset(places[place], 0, sizeof(struct symmetric));                  \
        shmem_barrier_all();                                                 \
        check(places[place]);                                                \
        shmem_barrier_all();                                                 \
    }

int main(int count, char **arguments) {
    static struct symmetric data;
    /* After a hang, the last line names the check. */
    setlinebuf(stdout);
    shmem_init();
    me = shmem_my_pe();
    processes = shmem_n_pes();
    next = (me + 1) % processes;
    previous = (me + processes - 1) % processes;
    struct symmetric *places[] = {shmem_malloc(sizeof data), &data};
    heap_lock = shmem_calloc(1, sizeof(long));
    CHECK(places[0] && heap_lock);
    CHECK(count == 2 && processes >= 2 && processes <= MOST_PROCESSES);

    RUN(put_and_get)
    RUN(to_itself)
    RUN(strided)
    RUN(atomics32)
    RUN(atomics64)
    RUN(contended_counter)
    RUN(locks)
    RUN(fence_and_wait)
    RUN(contexts)
    RUN(collectives)
    pointers(places[0], strcmp(arguments[1], "mapped") == 0);

    shmem_free(heap_lock);
    shmem_free(places[0]);
    shmem_finalize();
    if (me == 0) puts("all passed");
    return 0;
}
