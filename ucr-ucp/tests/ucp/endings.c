// In which order operations end, and what a flush and a close say of those before them.
#include "pair.h"

enum { COUNT = 6, LONG_HEADER = 7000, RECORD = 5000, HUGE = 32 * LARGE };
static ucp_ep_h peer;
static char *bytes, byte;
static int seen, calls, as_stream;

static void forget(void *request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    if (request) ucp_request_free(request);
}

static void post(int *slot);

static void consume(void *request, ucs_status_t status, size_t length, void *slot) {
    CHECK(status == UCS_OK && *(int *)slot == seen++);
    ucp_request_free(request), post(slot);
}

static void consume_tagged(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *slot) {
    consume(request, status, info->length, slot);
}

static void post(int *slot) {
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, .user_data = slot};
    size_t length;
    if (as_stream) param.cb.recv_stream = consume;
    else param.cb.recv = consume_tagged;
    while (calls++ < COUNT) {
        if (as_stream ? ucp_stream_recv_nbx(peer, slot, sizeof *slot, &length, &param)
                      : ucp_tag_recv_nbx(worker, slot, sizeof *slot, 1, -1, &param))
            return;
        CHECK(*slot == seen++);
    }
}

static void two_buffers_that_are_posted_in_turn_fill_in_order(void) {
    static int slots[2];
    seen = calls = 0;
    if (child) post(&slots[0]), post(&slots[1]);
    meet();
    if (child) {
        hear(&byte, 1);
        while (seen < COUNT) ucp_worker_progress(worker);
        return;
    }
    for (int i = 0; i < COUNT; i++)
        WAIT(as_stream ? ucp_stream_send_nbx(peer, &i, sizeof i, &PLAIN) : ucp_tag_send_nbx(peer, &i, sizeof i, 1, &PLAIN));
    tell(&byte, 1);
}

static size_t packable;
static void *start_pack(void *context, const void *buffer, size_t count) { return (void *)buffer; }
static size_t packed_size(void *state) { return 40 * RECORD; }
static size_t pack_records(void *state, size_t offset, void *out, size_t room) {
    size_t length = (room < packable - offset ? room : packable - offset) / RECORD * RECORD;
    return memcpy(out, (char *)state + offset, length), length;
}

static void long_records_arrive_and_a_packer_that_runs_dry_fails_both_sides(void) {
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_DATATYPE};
    ucp_generic_dt_ops_t ops = {.start_pack = start_pack, .packed_size = packed_size, .pack = pack_records};
    OK(ucp_dt_create_generic(&ops, NULL, &param.datatype));
    for (int missing = 0; missing < 2; missing++) {
        char *room = calloc(40, RECORD);
        packable = (40 - missing) * RECORD;
        if (child) CHECK(status_of(ucp_tag_send_nbx(peer, bytes, 1, 2, &param)) == (missing ? UCS_ERR_INVALID_PARAM : UCS_OK));
        else if (missing) CHECK(status_of(ucp_tag_recv_nbx(worker, room, 40 * RECORD, 2, -1, &PLAIN)) != UCS_OK);
        else WAIT(ucp_tag_recv_nbx(worker, room, 40 * RECORD, 2, -1, &PLAIN)), CHECK(has_pattern(room, 1, 40 * RECORD));
    }
    ucp_dt_destroy(param.datatype);
}

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param) {
    CHECK(has_pattern(header, 1, header_length));
    calls++;
    return param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV ? UCS_INPROGRESS : UCS_OK;
}

// The receiver makes no call until the flush has ended, and the sender none after that.
static void a_long_header_needs_no_receive(void) {
    ucp_am_handler_param_t handler = {UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, 1, .cb = keep};
    OK(ucp_worker_set_am_recv_handler(worker, &handler));
    calls = 0, meet();
    if (child) {
        WAIT(ucp_am_send_nbx(peer, 1, bytes, LONG_HEADER, bytes, 8, &PLAIN)), WAIT(ucp_ep_flush_nbx(peer, &PLAIN));
        tell(&byte, 1), hear(&byte, 1);
    } else {
        hear(&byte, 1);
        while (!calls) ucp_worker_progress(worker);
        tell(&byte, 1);
    }
}

static void a_close_ends_although_a_handler_keeps_its_message(void) {
    ucp_ep_h other = to_peer((ucp_ep_params_t){0});
    calls = 0, meet();
    if (child) forget(ucp_am_send_nbx(other, 1, NULL, 0, bytes, LARGE, &PLAIN));
    else while (!calls) ucp_worker_progress(worker);
    meet();
    if (child) WAIT(ucp_ep_close_nbx(other, &PLAIN));
}

static void a_flush_of_the_worker_covers_an_endpoint_that_is_closing(void) {
    ucp_ep_h other = to_peer((ucp_ep_params_t){0});
    if (child) {
        void *send = ucp_stream_send_nbx(other, bytes, 8 * LARGE, &PLAIN);
        forget(ucp_ep_close_nbx(other, &PLAIN));
        WAIT(ucp_worker_flush_nbx(worker, &PLAIN));
        OK(ucp_request_check_status(send)), ucp_request_free(send);
    }
}

static void count(void *request, ucs_status_t status, size_t length, void *data) {
    CHECK(status == UCS_ERR_CANCELED);
    calls++, ucp_request_free(request);
}

// The peer makes no call, so the send stays in flight.
static void a_forced_close_ends_after_its_callbacks_and_fails_a_flush(void) {
    ucp_ep_h other = to_peer((ucp_ep_params_t){0});
    ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    ucp_request_param_t counted = {UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv_stream = count};
    size_t length;
    if (!child) return tell(&byte, 1), (void)hear(&byte, 1);
    calls = 0, hear(&byte, 1);
    CHECK(UCS_PTR_IS_PTR(ucp_stream_recv_nbx(other, &byte, 1, &length, &counted)));
    forget(ucp_stream_send_nbx(other, bytes, HUGE, &PLAIN));
    void *flush = ucp_ep_flush_nbx(other, &PLAIN);
    WAIT(ucp_ep_close_nbx(other, &force));
    CHECK(calls == 1 && status_of(flush) == UCS_ERR_CANCELED);
    tell(&byte, 1);
}

int main(void) {
    // A service thread would send a long header that a flush has left behind.
    setenv("UCX_RNDV_THRESH", "4096", 1), setenv("UCR_SERVICE_THREAD", "n", 1);
    start(UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM, (ucp_worker_params_t){0});
    peer = to_peer((ucp_ep_params_t){0}), bytes = patterned(1, HUGE);
    long_records_arrive_and_a_packer_that_runs_dry_fails_both_sides(), meet();
    for (as_stream = 0; as_stream < 2; as_stream++) two_buffers_that_are_posted_in_turn_fill_in_order(), meet();
    a_long_header_needs_no_receive(), meet();
    a_close_ends_although_a_handler_keeps_its_message(), meet();
    a_flush_of_the_worker_covers_an_endpoint_that_is_closing(), meet();
    a_forced_close_ends_after_its_callbacks_and_fails_a_flush();
    finish();
}
