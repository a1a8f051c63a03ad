// Two processes with a worker each, and a socket between them that does not depend on the library.
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1), 0))
#define OK(call) CHECK((call) == UCS_OK)

enum { LARGE = 1 << 20 };
static const ucp_request_param_t PLAIN;
static ucp_context_h context;
static ucp_worker_h worker;
static char peer_address[4096];
// The child's id in the parent, and 0 in the child.
static pid_t child;
static int side;

static inline ucs_status_t status_of(void *request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) ucp_worker_progress(worker);
    ucp_request_free(request);
    return status;
}
#define WAIT(request) OK(status_of(request))

static inline ucp_request_param_t with_flags(unsigned flags) {
    return (ucp_request_param_t){UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
}

static inline void tell(const void *bytes, size_t length) { CHECK(write(side, bytes, length) == length); }
// Waits without any call of the library.
static inline size_t hear(void *bytes, size_t room) {
    ssize_t length = read(side, bytes, room);
    return CHECK(length > 0), length;
}
// A barrier in which the worker progresses.
static inline void meet(void) {
    char byte = 0;
    tell(&byte, 1);
    while (recv(side, &byte, 1, MSG_DONTWAIT) != 1) ucp_worker_progress(worker);
}

static inline char *patterned(int seed, size_t length) {
    char *bytes = malloc(length + 1);
    for (size_t at = 0; at < length; at++) bytes[at] = seed + at % 251;
    return bytes;
}
static inline int has_pattern(const void *bytes, int seed, size_t length) {
    for (size_t at = 0; at < length; at++)
        if (((const char *)bytes)[at] != (char)(seed + at % 251)) return 0;
    return 1;
}

static inline void start(uint64_t features, ucp_worker_params_t how) {
    int ends[2];
    ucp_address_t *address;
    size_t length;
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0 && (child = fork()) >= 0);
    side = ends[!child], close(ends[!!child]);
    OK(ucp_init(&(ucp_params_t){UCP_PARAM_FIELD_FEATURES, features}, NULL, &context));
    OK(ucp_worker_create(context, &how, &worker));
    OK(ucp_worker_get_address(worker, &address, &length));
    tell(address, length), hear(peer_address, sizeof peer_address);
    ucp_worker_release_address(worker, address);
}

static inline ucp_ep_h to_peer(ucp_ep_params_t params) {
    ucp_ep_h endpoint;
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, params.address = (void *)peer_address;
    OK(ucp_ep_create(worker, &params, &endpoint));
    return endpoint;
}

static inline void finish(void) {
    int status;
    meet();
    ucp_worker_destroy(worker), ucp_cleanup(context);
    if (child) CHECK(wait(&status) == child && status == 0), puts("passed");
}
