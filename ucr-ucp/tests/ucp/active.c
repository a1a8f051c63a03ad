// Active messages, from the child to the parent.
#include "pair.h"

static unsigned id = 700;
enum { ALIGNMENT = 64, LONG_HEADER = 20000 };
static ucp_ep_h peers[2];

// What the handler has last been given, and what it is to return.
static struct {
    int calls;
    void *data;
    size_t length, header_length;
    ucp_am_recv_param_t param;
} seen;
static ucs_status_t verdict;

static ucs_status_t note(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param) {
    CHECK(has_pattern(header, 3, header_length));
    if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        CHECK(has_pattern(data, 4, length) && (uintptr_t)data % ALIGNMENT == 0);
    seen.calls++, seen.data = data, seen.length = length, seen.header_length = header_length, seen.param = *param;
    return verdict;
}

static void handle(ucp_am_recv_callback_t callback, unsigned flags) {
    ucp_am_handler_param_t param = {UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                    UCP_AM_HANDLER_PARAM_FIELD_CB, id, flags, callback};
    OK(ucp_worker_set_am_recv_handler(worker, &param));
}

// The child gets its send's request, and the parent returns once the handler has run.
static void *pass(ucp_ep_h endpoint, size_t header_length, size_t length, unsigned flags, ucs_status_t answer) {
    ucp_request_param_t param = with_flags(flags);
    seen.calls = 0, verdict = answer;
    meet();
    if (!child) return ucp_am_send_nbx(endpoint, id, patterned(3, header_length), header_length, patterned(4, length), length, &param);
    while (!seen.calls) ucp_worker_progress(worker);
    CHECK(seen.calls == 1 && seen.length == length && seen.header_length == header_length);
    return NULL;
}

static int is_described(void) { return !!(seen.param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV); }

static void receive_the_data(void) {
    char *room = calloc(seen.length, 1);
    ucp_dt_iov_t parts[] = {{room, 3}, {room + 3, seen.length - 3}};
    ucp_request_param_t scattered = {UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};
    WAIT(ucp_am_recv_data_nbx(worker, seen.data, parts, 2, &scattered));
    CHECK(has_pattern(room, 4, seen.length));
}

static void the_sender_or_the_size_chooses_the_protocol(void) {
    struct { size_t header_length, length; unsigned flags; int is_described; } cases[] = {
        {0, 0, 0, 0}, {5, 100, 0, 0}, {LONG_HEADER, 100, 0, 0}, {LONG_HEADER, LARGE, 0, 1}, {1, LARGE, 0, 1},
        {1, 8, UCP_AM_SEND_FLAG_RNDV, 1}, {1, LARGE, UCP_AM_SEND_FLAG_EAGER, 0}, {1, 20 * LARGE, UCP_AM_SEND_FLAG_EAGER, 0},
    };
    for (int i = 0; i < sizeof cases / sizeof *cases; i++) {
        void *send = pass(peers[0], cases[i].header_length, cases[i].length, cases[i].flags,
                          cases[i].is_described ? UCS_INPROGRESS : UCS_OK);
        CHECK(!child || is_described() == cases[i].is_described);
        if (child && is_described()) receive_the_data();
        WAIT(send);
    }
}

static void data_that_is_not_received_ends_its_send(void) {
    WAIT(pass(peers[0], 0, LARGE, 0, UCS_OK));
    void *send = pass(peers[0], 0, LARGE, 0, UCS_INPROGRESS);
    if (child) ucp_am_data_release(worker, seen.data);
    WAIT(send);
    CHECK(status_of(pass(peers[0], 0, LARGE, 0, UCS_ERR_NO_MEMORY)) == (child ? UCS_OK : UCS_ERR_REJECTED));
}

static void a_handler_keeps_its_data(void) {
    handle(note, UCP_AM_FLAG_PERSISTENT_DATA);
    WAIT(pass(peers[0], 0, 100, 0, UCS_INPROGRESS));
    void *first = seen.data;
    WAIT(pass(peers[0], 0, 200, 0, UCS_INPROGRESS));
    if (!child) return;
    CHECK(seen.param.recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA && has_pattern(first, 4, 100));
    ucp_am_data_release(worker, first), receive_the_data();
}

// The third endpoint is one that the parent makes only after the message has come.
static void a_reply_endpoint_is_the_senders_partner(void) {
    for (int i = 0; i < 2; i++) {
        WAIT(pass(peers[i], 0, 1, UCP_AM_SEND_FLAG_REPLY, UCS_OK));
        CHECK(!child || (seen.param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP && seen.param.reply_ep == peers[i]));
    }
    WAIT(pass(child ? NULL : to_peer((ucp_ep_params_t){0}), 0, 1, UCP_AM_SEND_FLAG_REPLY, UCS_OK));
    char word[5] = "echo";
    if (!child) return WAIT(ucp_tag_recv_nbx(worker, memset(word, 0, 5), 5, 1, -1, &PLAIN)), (void)CHECK(!strcmp(word, "echo"));
    WAIT(ucp_tag_send_nbx(seen.param.reply_ep, word, 5, 1, &PLAIN));
    CHECK(to_peer((ucp_ep_params_t){0}) == seen.param.reply_ep);
}

static ucs_status_t count(void *arg, const void *header, size_t header_length, void *data, size_t length,
                          const ucp_am_recv_param_t *param) {
    CHECK(!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) && *(int *)header == seen.calls++);
    CHECK(has_pattern(data, 4, length));
    return UCS_OK;
}

static void a_message_whose_handler_is_removed_is_refused(void) {
    handle(NULL, 0), meet();
    if (!child) CHECK(status_of(ucp_am_send_nbx(peers[0], id, NULL, 0, patterned(4, LARGE), LARGE, &PLAIN)) == UCS_ERR_REJECTED);
    meet();
}

static void a_reply_endpoint_outlasts_its_peer(void) {
    ucp_worker_h first = worker;
    handle(note, 0);
    if (!child) OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker));
    WAIT(pass(child ? NULL : to_peer((ucp_ep_params_t){0}), 0, 1, UCP_AM_SEND_FLAG_REPLY, UCS_OK));
    if (!child) return ucp_worker_destroy(worker), (void)(worker = first);
    ucs_status_t status;
    while ((status = status_of(ucp_tag_send_nbx(seen.param.reply_ep, "", 0, 1, &PLAIN))) == UCS_OK) ucp_worker_progress(worker);
    for (int turn = 0; turn < 100000; turn++) ucp_worker_progress(worker);
    CHECK(status == UCS_ERR_CONNECTION_RESET && status_of(ucp_tag_send_nbx(seen.param.reply_ep, "", 0, 1, &PLAIN)) == status);
}

// They are more than the sender has credit for, and have no handler at first.
static void a_flood_of_small_messages_comes_whole_and_in_order(void) {
    enum { FLOOD = 20000 };
    static void *sends[FLOOD];
    char *bytes = patterned(4, 2000);
    seen.calls = 0, id++;
    meet();
    for (int i = 0; !child && i < FLOOD; i++) {
        ucp_request_param_t copied = with_flags(UCP_AM_SEND_FLAG_COPY_HEADER);
        sends[i] = ucp_am_send_nbx(peers[0], id, &i, sizeof i, bytes, 2000, &copied);
    }
    meet();
    handle(count, 0);
    while (child && seen.calls < FLOOD) ucp_worker_progress(worker);
    for (int i = 0; i < FLOOD; i++) WAIT(sends[i]);
}

int main(void) {
    start(UCP_FEATURE_AM | UCP_FEATURE_TAG, (ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = ALIGNMENT});
    for (int i = 0; i < 2; i++) peers[i] = to_peer((ucp_ep_params_t){0});
    handle(note, 0);
    the_sender_or_the_size_chooses_the_protocol();
    data_that_is_not_received_ends_its_send();
    a_reply_endpoint_is_the_senders_partner();
    a_handler_keeps_its_data();
    a_flood_of_small_messages_comes_whole_and_in_order();
    a_message_whose_handler_is_removed_is_refused();
    a_reply_endpoint_outlasts_its_peer();
    finish();
}
