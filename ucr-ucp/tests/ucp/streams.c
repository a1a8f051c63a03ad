// Streams, on endpoints that are made from addresses.
#include "pair.h"

static ucp_ep_h peers[2];

static size_t read_some(ucp_ep_h endpoint, void *room, size_t count, const ucp_request_param_t *param) {
    size_t length;
    ucs_status_t status;
    void *request = ucp_stream_recv_nbx(endpoint, room, count, &length, param);
    CHECK(!UCS_PTR_IS_ERR(request));
    if (!request) return length;
    while ((status = ucp_stream_recv_request_test(request, &length)) == UCS_INPROGRESS) ucp_worker_progress(worker);
    OK(status), ucp_request_free(request);
    return length;
}

static void read_all(ucp_ep_h endpoint, void *room, size_t length) {
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    CHECK(read_some(endpoint, room, length, &all) == length);
}

static size_t any_length(size_t most) {
    size_t length = 1 + rand() % (1 << rand() % 21);
    return length < most ? length : most;
}

static void any_cuts_on_either_side_give_the_bytes(void) {
    enum { TOTAL = 24 * LARGE };
    char *bytes = child ? calloc(TOTAL, 1) : patterned(1, TOTAL);
    srand(child ? 1 : 2);
    for (size_t at = 0, length; at < TOTAL; at += length) {
        length = any_length(TOTAL - at);
        int way = rand() % 4;
        if (!child) {
            void *send = ucp_stream_send_nbx(peers[0], bytes + at, length, &PLAIN);
            if (way && UCS_PTR_IS_PTR(send)) ucp_request_free(send);
            else WAIT(send);
        } else if (way == 0) {
            read_all(peers[0], bytes + at, length);
        } else if (way == 1) {
            ucp_dt_iov_t parts[] = {{bytes + at, length / 3}, {bytes + at + length / 3, length - length / 3}};
            length = read_some(peers[0], parts, 2, &(ucp_request_param_t){UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()});
        } else if (way == 2) {
            length = read_some(peers[0], bytes + at, length, &PLAIN);
        } else {
            void *data;
            while (!(data = ucp_stream_recv_data_nb(peers[0], &length))) ucp_worker_progress(worker);
            CHECK(UCS_PTR_IS_PTR(data));
            memcpy(bytes + at, data, length), ucp_stream_data_release(peers[0], data);
        }
    }
    CHECK(has_pattern(bytes, 1, TOTAL));
    meet();
}

static void both_sides_write_before_they_read(void) {
    char *bytes = patterned(2, LARGE);
    for (int i = 0; i < 3; i++) WAIT(ucp_stream_send_nbx(peers[0], bytes, LARGE, &PLAIN));
    for (int i = 0; i < 3; i++) read_all(peers[0], memset(bytes, 0, LARGE), LARGE), CHECK(has_pattern(bytes, 2, LARGE));
}

static void a_read_ends_between_elements(void) {
    char room[16];
    size_t length;
    if (!child) return WAIT(ucp_stream_send_nbx(peers[0], "123456", 6, &PLAIN)), meet(), meet(), (void)WAIT(ucp_stream_send_nbx(peers[0], "78", 2, &PLAIN));
    ucp_request_param_t words = {UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(4)};
    void *request = ucp_stream_recv_nbx(peers[0], room, 4, &length, &words);
    meet(), CHECK(ucp_request_check_status(request) == UCS_INPROGRESS), meet();
    while (ucp_stream_recv_request_test(request, &length) == UCS_INPROGRESS) ucp_worker_progress(worker);
    CHECK(length == 8 && memcmp(room, "12345678", 8) == 0), ucp_request_free(request);
}

static void each_pair_of_endpoints_has_its_own_stream(void) {
    ucp_stream_poll_ep_t ready[2];
    char byte = 0;
    if (!child) return WAIT(ucp_stream_send_nbx(peers[1], "b", 1, &PLAIN)), meet(), (void)WAIT(ucp_stream_send_nbx(peers[0], "a", 1, &PLAIN));
    ssize_t count;
    while (!(count = ucp_stream_worker_poll(worker, ready, 2, 0))) ucp_worker_progress(worker);
    CHECK(count == 1 && ready[0].ep == peers[1] && ready[0].user_data == &peers[1]);
    meet();
    read_all(peers[0], &byte, 1), CHECK(byte == 'a');
    read_all(peers[1], &byte, 1), CHECK(byte == 'b');
}

static void a_close_cancels_its_reads(void) {
    char byte;
    size_t length;
    void *request = ucp_stream_recv_nbx(peers[1], &byte, 1, &length, &PLAIN);
    WAIT(ucp_ep_close_nbx(peers[1], &PLAIN));
    CHECK(status_of(request) == UCS_ERR_CANCELED);
}

int main(void) {
    start(UCP_FEATURE_STREAM, (ucp_worker_params_t){0});
    for (int i = 0; i < 2; i++) peers[i] = to_peer((ucp_ep_params_t){UCP_EP_PARAM_FIELD_USER_DATA, .user_data = &peers[i]});
    any_cuts_on_either_side_give_the_bytes();
    both_sides_write_before_they_read(), meet();
    a_read_ends_between_elements(), meet();
    each_pair_of_endpoints_has_its_own_stream(), meet();
    a_close_cancels_its_reads();
    finish();
}
