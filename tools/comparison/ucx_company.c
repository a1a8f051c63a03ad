// UCX's latency, receiving from any peer, in the company that ucr-bench's options of the same
// names give a worker, down to the tags and masks of the posted receives and held messages.
//
// usage: ucx_company SECONDS CPU0 CPU1 SIZE STRETCH LOCAL_PEERS TCP_PEERS POSTED HELD HANDLERS
#include "harness.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { PING = 1, BARRIER, TIMING, EXCHANGE, MOST_LANES = 16 };
static const ucp_tag_t FIRST_HELD = 1ull << 62, FIRST_POSTED = 1ull << 63, EXACT = ~0ull;
static const ucp_request_param_t PLAIN;

// A further worker on the rank's own thread, and both ends of its connection.
typedef struct { ucp_worker_h worker; ucp_ep_h to_peer, to_rank; } peer;

static ucp_worker_h worker;
static ucp_ep_h partner;
static peer *local_peers;
static long size, stretch, local_count, tcp_count, posted_count, held_count, handler_count;
static char *source, *target;
static int rank;

static void require(int holds, const char *what) {
    if (!holds) fprintf(stderr, "ucx_company: rank %d: %s\n", rank, what), exit(1);
}

static void check(ucs_status_t status) {
    if (status != UCS_OK) require(0, ucs_status_string(status));
}

// Waits for a request, progressing the rank's worker and `other`, if there is one.
static inline void finish(ucs_status_ptr_t request, ucp_worker_h other) {
    if (!UCS_PTR_IS_PTR(request)) return check(UCS_PTR_STATUS(request));
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        ucp_worker_progress(worker);
        if (other) ucp_worker_progress(other);
    }
    check(status);
    ucp_request_free(request);
}

static inline void send_to_partner(ucp_tag_t tag, const void *data, size_t len) {
    finish(ucp_tag_send_nbx(partner, data, len, tag, &PLAIN), NULL);
}

static inline void receive(ucp_tag_t tag, void *data, size_t len) {
    finish(ucp_tag_recv_nbx(worker, data, len, tag, EXACT, &PLAIN), NULL);
}

static void barrier(void) { send_to_partner(BARRIER, NULL, 0), receive(BARRIER, NULL, 0); }

// `transports` is a value of UCX_TLS, or NULL for the default.
static ucp_context_h new_context(const char *transports) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | (handler_count ? UCP_FEATURE_AM : 0)};
    ucp_config_t *config;
    ucp_context_h context;
    check(ucp_config_read(NULL, NULL, &config));
    if (transports) check(ucp_config_modify(config, "TLS", transports));
    check(ucp_init(&params, config, &context));
    ucp_config_release(config);
    return context;
}

static ucp_worker_h new_worker(ucp_context_h context) {
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_worker_h made;
    check(ucp_worker_create(context, &params, &made));
    return made;
}

static ucp_worker_attr_t address_of(ucp_worker_h owner) {
    ucp_worker_attr_t attributes = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    check(ucp_worker_query(owner, &attributes));
    return attributes;
}

static ucp_ep_h new_endpoint(ucp_worker_h from, const void *address) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    ucp_ep_h endpoint;
    check(ucp_ep_create(from, &params, &endpoint));
    return endpoint;
}

// Small messages take shared memory whenever the endpoint has it.
static int has_shared_memory(ucp_ep_h endpoint) {
    ucp_transport_entry_t lanes[MOST_LANES];
    ucp_ep_attr_t attributes = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                                .transports = {lanes, MOST_LANES, sizeof *lanes}};
    check(ucp_ep_query(endpoint, &attributes));
    for (unsigned i = 0; i < attributes.transports.num_entries; i++) {
        const char *name = lanes[i].transport_name;
        if (!strcmp(name, "posix") || !strcmp(name, "sysv")) return 1;
    }
    return 0;
}

static void connect_partner(int channel) {
    static char theirs[1 << 16];
    ucp_worker_attr_t own = address_of(worker);
    if (write(channel, own.address, own.address_length) < 0) fail("sending the address");
    require(read(channel, theirs, sizeof theirs) > 0, "the partner sent no address");
    partner = new_endpoint(worker, theirs);
    barrier();
    require(has_shared_memory(partner), "the partner is not on shared memory");
}

// One message each way.
static void exchange(const peer *with) {
    uint64_t words[3] = {0};
    ucs_status_ptr_t requests[] = {
        ucp_tag_recv_nbx(worker, &words[0], 8, EXCHANGE, EXACT, &PLAIN),
        ucp_tag_recv_nbx(with->worker, &words[1], 8, EXCHANGE, EXACT, &PLAIN),
        ucp_tag_send_nbx(with->to_peer, &words[2], 8, EXCHANGE, &PLAIN),
        ucp_tag_send_nbx(with->to_rank, &words[2], 8, EXCHANGE, &PLAIN),
    };
    for (int i = 0; i < 4; i++) finish(requests[i], with->worker);
}

static peer *add_peers(long count, int local) {
    if (count == 0) return NULL;
    ucp_context_h context = new_context(local ? "sm" : "tcp");
    peer *peers = (peer *)allocate(count * sizeof *peers);
    for (peer *p = peers; p < peers + count; p++) {
        p->worker = new_worker(context);
        p->to_rank = new_endpoint(p->worker, address_of(worker).address);
        p->to_peer = new_endpoint(worker, address_of(p->worker).address);
        exchange(p);
        require(has_shared_memory(p->to_peer) == local, "a peer is on the wrong transport");
    }
    return peers;
}

static ucs_status_t count_call(void *calls, const void *header, size_t header_len, void *data,
                               size_t len, const ucp_am_recv_param_t *param) {
    ++*(long *)calls;
    return UCS_OK;
}

static void run_handlers_once(void) {
    static long calls;
    for (long id = 0; id < handler_count; id++) {
        ucp_am_handler_param_t handler = {
            .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                          UCP_AM_HANDLER_PARAM_FIELD_ARG,
            .id = id, .cb = count_call, .arg = &calls};
        check(ucp_worker_set_am_recv_handler(worker, &handler));
    }
    barrier();  // UCX drops a message that comes before its handler
    for (long id = 0; id < handler_count; id++)
        finish(ucp_am_send_nbx(partner, id, NULL, 0, NULL, 0, &PLAIN), NULL);
    while (calls < handler_count) ucp_worker_progress(worker);
}

static void post_and_hold(void) {
    static uint64_t unused;
    const ucp_tag_t masks[] = {EXACT, EXACT, EXACT << 8, EXACT << 16};
    for (long i = 0; i < posted_count; i++) {
        ucp_tag_t tag = FIRST_POSTED + (i << 16);
        ucs_status_ptr_t request = ucp_tag_recv_nbx(worker, &unused, 8, tag, masks[i % 4], &PLAIN);
        require(UCS_PTR_IS_PTR(request), "a receive could not be posted");
    }
    for (long i = 0; i < held_count; i++) send_to_partner(FIRST_HELD + i, &unused, 8);
}

static void require_all_held(void) {
    ucp_tag_recv_info_t info;
    for (long i = 0; i < held_count; i++)
        require(ucp_tag_probe_nb(worker, FIRST_HELD + i, EXACT, 0, &info) != NULL, "a message is not held");
}

static timing pass(long n) {
    timing took = {0, 0};
    barrier();
    double began = now();
    for (; n > 0; n -= stretch) {
        for (long i = 0; i < local_count; i++) exchange(&local_peers[i]);
        barrier(), barrier();
        double start = now();
        for (long left = n < stretch ? n : stretch; left--;) {
            if (rank == 0) send_to_partner(PING, source, size);
            receive(PING, target, size);
            if (rank == 1) send_to_partner(PING, source, size);
        }
        took.counted += now() - start;
    }
    took.passed = now() - began;
    if (rank == 0) send_to_partner(TIMING, &took, sizeof took);
    else receive(TIMING, &took, sizeof took);
    return took;
}

// Rank 0 would spin for ever without its partner.
static void on_child_exit(int signal) {
    int status;
    if (wait(&status) > 0 && status != 0) _exit(1);
}

int main(int argc, char **argv) {
    long *numbers[] = {&size, &stretch, &local_count, &tcp_count, &posted_count, &held_count, &handler_count};
    require(argc == 11, "usage: SECONDS CPU0 CPU1 SIZE STRETCH LOCAL_PEERS TCP_PEERS POSTED HELD HANDLERS");
    for (int i = 0; i < 7; i++) *numbers[i] = atol(argv[4 + i]);
    require(size > 0 && stretch > 0, "SIZE and STRETCH must be positive");
    int channels[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channels)) fail("socketpair");
    signal(SIGCHLD, on_child_exit);
    pid_t child = fork();
    if (child < 0) fail("fork");
    rank = child == 0;
    if (rank == 1) prctl(PR_SET_PDEATHSIG, SIGKILL);
    pin(atoi(argv[2 + rank]));
    source = allocate(size), target = allocate(size);

    worker = new_worker(new_context(NULL));
    connect_partner(channels[rank]);
    local_peers = add_peers(local_count, 1);
    add_peers(tcp_count, 0);
    run_handlers_once();
    post_and_hold();
    double seconds = seconds_per(pass, atof(argv[1])) / 2;
    require_all_held();
    barrier();
    if (rank == 0) printf("company %ld %g\n", size, seconds), wait(NULL);
    return 0;
}
