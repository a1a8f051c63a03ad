// Derived datatypes, which the library cuts into fragments wherever it likes.
#include "check.h"

#include <stddef.h>

// Blocks of doubles with a gap of one, sent as such and received packed, and then the other way.
// MPICH receives long blocks through a scatter list.
CASE(derived) {
    static const int SHAPES[][2] = {{2, 3}, {1000, 3}, {100000, 3}, {64, 4096}};
    for (int shape = 0; shape < 4 && rank < 2; shape++) {
        int blocks = SHAPES[shape][0], doubles = SHAPES[shape][1];
        int block = doubles * 8, stride = block + 8, span = blocks * stride;
        MPI_Datatype gapped;
        MPI_Type_vector(blocks, doubles, doubles + 1, MPI_DOUBLE, &gapped), MPI_Type_commit(&gapped);
        if (rank == 0) {
            MPI_Send(fill(shape, span), 1, gapped, 1, 1, WORLD);
            MPI_Recv(blank(span), 1, gapped, 1, 2, WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < span; i++) CHECK(in[i] == (i % stride < block ? out[i] : UNTOUCHED));
        } else {
            MPI_Recv(blank(span), blocks * doubles, MPI_DOUBLE, 0, 1, WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < blocks * block; i++) CHECK(in[i] == byte_at(shape, i / block * stride + i % block));
            MPI_Send(in, blocks * doubles, MPI_DOUBLE, 0, 2, WORLD);
        }
        MPI_Type_free(&gapped);
    }
}

// Runs of bytes with gaps between them, in rising or in falling order.
typedef struct { int run, gap, falling; } layout;

static int span_of(layout it, int bytes) { return (bytes / it.run + 1) * (it.run + it.gap); }

// Where a byte lies, in the memory for a message of `bytes`.
static int place_of(layout it, int bytes, int index) {
    int run = it.falling ? bytes / it.run - index / it.run : index / it.run;
    return run * (it.run + it.gap) + index % it.run;
}

// Whole runs from `place_of` the first byte, and a last one of `tail` bytes.
static MPI_Datatype type_of(layout it, int bytes, int tail) {
    int runs = bytes / it.run, stride = (it.run + it.gap) * (it.falling ? -1 : 1);
    MPI_Datatype parts[2] = {MPI_DATATYPE_NULL, MPI_BYTE}, whole;
    MPI_Type_vector(runs, it.run, stride, MPI_BYTE, &parts[0]);
    MPI_Type_create_struct(2, (int[]){1, tail}, (MPI_Aint[]){0, (MPI_Aint)runs * stride}, parts, &whole);
    MPI_Type_free(&parts[0]), MPI_Type_commit(&whole);
    return whole;
}

// The receive has room for the whole of its last run, so the message ends inside an element.
static void convert(layout from, layout to, int bytes, int posted_early) {
    if (rank == 0) {
        MPI_Datatype type = type_of(from, bytes, bytes % from.run);
        fill(bytes, span_of(from, bytes));
        if (posted_early) expect(0, 0, 1, 2);
        MPI_Send(out + place_of(from, bytes, 0), 1, type, 1, 1, WORLD);
        MPI_Type_free(&type);
    } else if (rank == 1) {
        MPI_Datatype type = type_of(to, bytes, to.run);
        MPI_Request request;
        MPI_Status status;
        blank(span_of(to, bytes));
        if (!posted_early) MPI_Probe(0, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(in + place_of(to, bytes, 0), 1, type, 0, 1, WORLD, &request);
        MPI_Type_free(&type);
        if (posted_early) send_pattern(0, 0, 0, 2);
        MPI_Wait(&request, &status);
        CHECK(describes(&status, 0, 1, bytes));
        for (int i = 0; i < bytes; i++) {
            CHECK(in[place_of(to, bytes, i)] == byte_at(bytes, place_of(from, bytes, i)));
            in[place_of(to, bytes, i)] = UNTOUCHED;
        }
        for (int i = span_of(to, bytes); i >= 0; i--) CHECK(in[i] == UNTOUCHED);
    }
}

CASE(odd_layouts) {
    static const layout LAYOUTS[] = {{3, 2, 0}, {13, 1, 1}, {4099, 5, 0}, {70001, 0, 0}, {257, 3, 1}};
    static const int BYTES[] = {5, 8191, 65537, 300007, 2000003};
    for (int from = 0; from < COUNT(LAYOUTS); from++)
        for (int size = 0; size < COUNT(BYTES); size++)
            convert(LAYOUTS[from], LAYOUTS[(from + size + 1) % COUNT(LAYOUTS)], BYTES[size], (from ^ size) & 1);
}

typedef struct { char letter; double real; short number; } padded;
typedef struct { double real; char unused; char letter; short number; } reordered;

#define RECORD_TYPE(record) \
    record_type((MPI_Aint[]){offsetof(record, letter), offsetof(record, real), offsetof(record, number)}, sizeof(record))

static MPI_Datatype record_type(MPI_Aint offsets[3], MPI_Aint size) {
    MPI_Datatype fields, record;
    MPI_Type_create_struct(3, (int[]){1, 1, 1}, offsets, (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE, MPI_SHORT}, &fields);
    MPI_Type_create_resized(fields, 0, size, &record);
    MPI_Type_free(&fields), MPI_Type_commit(&record);
    return record;
}

// A record packs to 11 bytes, so fragments end inside its double, where an MPI may stop short.
CASE(records) {
    MPI_Datatype type = rank == 0 ? RECORD_TYPE(padded) : RECORD_TYPE(reordered);
    for (int count = 2; count <= 200000 && rank < 2; count *= 10) {
        if (rank == 0) {
            padded *all = malloc(count * sizeof *all);
            for (int i = 0; i < count; i++) all[i] = (padded){i % 127, i / 7.0, i % 32749};
            MPI_Send(all, count, type, 1, 1, WORLD);
            free(all);
        } else {
            reordered *all = calloc(count, sizeof *all);
            MPI_Recv(all, count, type, 0, 1, WORLD, MPI_STATUS_IGNORE);
            for (int i = 0; i < count; i++)
                CHECK(all[i].letter == i % 127 && all[i].real == i / 7.0 && all[i].number == i % 32749 && !all[i].unused);
            free(all);
        }
    }
    MPI_Type_free(&type);
}
