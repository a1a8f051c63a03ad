// The loss of process_vm_readv and process_vm_writev while a job runs.
#include "check.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static void deny_cma(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
    };
    struct sock_fprog filter = {COUNT(steps), steps};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter) == 0);
}

// The filter comes after a long message has been announced, and before it is received.
CASE(cma_revoked) {
    enum { SIZE = 5 << 20 };
    MPI_Request request;
    MPI_Isend(fill(rank, SIZE), SIZE, MPI_BYTE, !rank, 1, WORLD, &request);
    MPI_Probe(!rank, 1, WORLD, MPI_STATUS_IGNORE);
    deny_cma();
    MPI_Barrier(WORLD);
    expect(!rank, SIZE, !rank, 1);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}
