// Listeners, error handlers and sleeping. The parent is the server, and sleeps in every wait of its own.
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>

#include "pair.h"

static struct sockaddr_in server;
static ucp_conn_request_h caller;
static ucp_ep_h accepted, failed;
static ucs_status_t failure;
static int failures;

#define SLEEP_UNTIL(condition) \
    while (!(condition)) \
        if (!ucp_worker_progress(worker) && !(condition)) OK(ucp_worker_wait(worker))

static void on_caller(ucp_conn_request_h request, void *arg) { caller = request; }
static void on_endpoint(ucp_ep_h endpoint, void *arg) { accepted = endpoint; }
static void on_failure(void *arg, ucp_ep_h endpoint, ucs_status_t status) { failures++, failed = endpoint, failure = status; }

static const ucp_ep_params_t WATCHED = {UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                        .err_mode = UCP_ERR_HANDLING_MODE_PEER, .err_handler = {on_failure}};

static void expect_failure(ucp_ep_h endpoint, ucs_status_t status) {
    SLEEP_UNTIL(failures);
    CHECK(failures-- == 1 && failed == endpoint && failure == status);
    CHECK(UCS_PTR_IS_ERR(ucp_tag_send_nbx(endpoint, "x", 1, 0, &PLAIN)));
    WAIT(ucp_ep_close_nb(endpoint, UCP_EP_CLOSE_MODE_FORCE));
}

static ucp_listener_h listen_with(uint64_t handler) {
    ucp_listener_h listener = NULL, twin;
    if (!child) return hear(&server, sizeof server), NULL;
    server = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t params = {UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | handler, {(void *)&server, sizeof server}, {on_endpoint}, {on_caller}};
    ucp_listener_attr_t facts = {UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(ucp_listener_create(worker, &params, &listener)), OK(ucp_listener_query(listener, &facts));
    memcpy(&server, &facts.sockaddr, sizeof server);
    CHECK(ucp_listener_create(worker, &params, &twin) == UCS_ERR_BUSY);
    tell(&server, sizeof server);
    return listener;
}

static ucp_ep_h dial(void) {
    ucp_ep_h endpoint;
    ucp_ep_params_t params = WATCHED;
    params.field_mask |= UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
    params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER, params.sockaddr = (ucs_sock_addr_t){(void *)&server, sizeof server};
    OK(ucp_ep_create(worker, &params, &endpoint));
    return endpoint;
}

static ucp_conn_request_h next_caller(void) {
    ucp_conn_request_attr_t facts = {UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR};
    SLEEP_UNTIL(caller);
    ucp_conn_request_h request = caller;
    caller = NULL, OK(ucp_conn_request_query(request, &facts));
    CHECK(((struct sockaddr_in *)&facts.client_address)->sin_addr.s_addr == server.sin_addr.s_addr);
    return request;
}

static void exchange(ucp_ep_h endpoint) {
    char *room = calloc(LARGE, 1);
    size_t length;
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    WAIT(ucp_stream_send_nbx(endpoint, patterned(5, LARGE), LARGE, &PLAIN));
    WAIT(ucp_stream_recv_nbx(endpoint, room, LARGE, &length, &all));
    CHECK(has_pattern(room, 5, LARGE));
}

// The last words of a client that closes by force still arrive, and then its end.
static void a_client_is_served_by_another_worker_until_it_closes(ucp_ep_close_flags_t how) {
    ucp_request_param_t closing = with_flags(how);
    if (!child) {
        ucp_ep_h endpoint = dial();
        WAIT(ucp_ep_flush_nbx(endpoint, &PLAIN)), exchange(endpoint);
        WAIT(ucp_stream_send_nbx(endpoint, "bye", 4, &PLAIN)), WAIT(ucp_ep_close_nbx(endpoint, &closing));
        return meet();
    }
    ucp_worker_h first = worker;
    ucp_ep_h endpoint;
    ucp_ep_params_t params = WATCHED;
    char words[4];
    size_t length;
    params.field_mask |= UCP_EP_PARAM_FIELD_CONN_REQUEST, params.conn_request = next_caller();
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    OK(ucp_ep_create(worker, &params, &endpoint)), exchange(endpoint);
    SLEEP_UNTIL(failures);
    CHECK(!ucp_stream_recv_nbx(endpoint, words, 4, &length, &PLAIN) && !strcmp(words, "bye"));
    CHECK(status_of(ucp_stream_recv_nbx(endpoint, words, 4, &length, &PLAIN)) == UCS_ERR_CONNECTION_RESET);
    expect_failure(endpoint, UCS_ERR_CONNECTION_RESET);
    ucp_worker_destroy(worker), worker = first;
    meet();
}

static void a_listener_accepts_by_itself(const char *lane) {
    ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
    if (child) SLEEP_UNTIL(accepted);
    ucp_ep_h endpoint = child ? accepted : dial();
    ucp_transport_entry_t entries[4];
    ucp_ep_attr_t facts = {UCP_EP_ATTR_FIELD_TRANSPORTS | (child ? UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR : UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR),
                           .transports = {entries, 4, sizeof *entries}};
    exchange(endpoint), OK(ucp_ep_query(endpoint, &facts));
    CHECK(facts.transports.num_entries >= 1 && !strcmp(entries[0].transport_name, lane));
    CHECK(!memcmp(child ? &facts.local_sockaddr : &facts.remote_sockaddr, &server, sizeof server));
    if (child) ucp_listener_destroy(listener);
    meet();
    if (!child) expect_failure(dial(), UCS_ERR_NOT_CONNECTED);
}

static void *signal_the_worker(void *unused) { return OK(ucp_worker_signal(worker)), NULL; }

static void a_signal_is_never_lost(int epoll) {
    pthread_t thread;
    struct epoll_event event;
    OK(ucp_worker_signal(worker));
    for (int turn = 0; turn < 10000; turn++) ucp_worker_progress(worker);
    CHECK(ucp_worker_arm(worker) == UCS_ERR_BUSY);
    while (ucp_worker_arm(worker) == UCS_ERR_BUSY) ucp_worker_progress(worker);
    pthread_create(&thread, NULL, signal_the_worker, NULL), pthread_join(thread, NULL);
    CHECK(epoll_wait(epoll, &event, 1, 0) == 1 && event.data.ptr == &worker);
}

// It has never been used, and its handler is enough to have it connected.
static void a_killed_peer_reaches_the_handler(void) {
    if (!child) for (;;) ucp_worker_progress(worker);
    ucp_ep_h idle = to_peer(WATCHED), busy = to_peer((ucp_ep_params_t){0});
    void *unmatched = ucp_tag_send_nbx(busy, calloc(LARGE, 1), LARGE, 1, &PLAIN);
    WAIT(ucp_tag_send_nbx(busy, "x", 1, 2, &PLAIN));
    CHECK(kill(child, SIGKILL) == 0 && wait(NULL) == child);
    expect_failure(idle, UCS_ERR_CONNECTION_RESET);
    CHECK(status_of(unmatched) == UCS_ERR_CONNECTION_RESET);
}

int main(int count, char **arguments) {
    start(UCP_FEATURE_STREAM | UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP, (ucp_worker_params_t){0});
    ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    a_client_is_served_by_another_worker_until_it_closes(0);
    a_client_is_served_by_another_worker_until_it_closes(UCP_EP_CLOSE_FLAG_FORCE);
    child ? OK(ucp_listener_reject(listener, next_caller())) : expect_failure(dial(), UCS_ERR_REJECTED);
    meet();
    a_listener_accepts_by_itself(arguments[1]);
    meet();
    a_killed_peer_reaches_the_handler();

    int epoll = epoll_create1(0);
    ucp_worker_destroy(worker);
    ucp_worker_params_t joined = {UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA, .user_data = &worker, .event_fd = epoll};
    OK(ucp_worker_create(context, &joined, &worker));
    a_signal_is_never_lost(epoll);
    // The report of the traffic must not depend on a clean-up.
    puts("passed");
}
