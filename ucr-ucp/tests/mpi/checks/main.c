// What MPI programs rely on, with every byte checked.
//
// usage: checks CASE...
#include "check.h"

int rank, ranks;
const char *program;

static struct { const char *name; void (*run)(void); } cases[64];
static int case_count;

void add_case(const char *name, void (*run)(void)) {
    CHECK(case_count < COUNT(cases));
    cases[case_count].name = name, cases[case_count++].run = run;
}

static void run_case(const char *name) {
    int at = 0;
    while (at < case_count && strcmp(cases[at].name, name)) at++;
    CHECK(at < case_count);
    cases[at].run();
    MPI_Barrier(WORLD);
    if (rank == 0) printf("%s passed\n", name), fflush(stdout);
}

int main(int argc, char **argv) {
    int threaded = argc > 1 && !strncmp(argv[1], "threads", strlen("threads"));
    int wanted = threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, granted;
    program = argv[0];
    MPI_Init_thread(&argc, &argv, wanted, &granted);
    CHECK(granted >= wanted);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    for (int i = 1; i < argc; i++) run_case(argv[i]);
    return MPI_Finalize();
}
