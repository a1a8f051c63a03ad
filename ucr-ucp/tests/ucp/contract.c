// The promises of UCP that the MPIs do not put to the test, on a worker that sends to itself.
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1), 0))

// A struct that ends before a field, as an older caller's would. Touching that field is a fault.
#define CUT_AT(type, field) ((type *)before_a_fault(offsetof(type, field)))

static ucp_worker_h worker;
static ucp_ep_h self;
static int made, cleaned, progressing, calls;
static char large[1 << 20], order[8];

static void *before_a_fault(size_t size) {
    size_t page = getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    return pages + page - size;
}

static void init(void *request) { made++, *(int *)request = 42; }
static void cleanup(void *request) { cleaned += *(int *)request == 42; }
static void progress(void) { progressing++, ucp_worker_progress(worker), progressing--; }

static void wait_for(void *request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    if (!request) return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS) progress();
    CHECK(ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
}

static void send_tag(ucp_tag_t tag) {
    wait_for(ucp_tag_send_nbx(self, "data", 4, tag, CUT_AT(ucp_request_param_t, request)));
}

static void count(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    CHECK(progressing && *(int *)request == 42 && status == UCS_OK && info->length == 4);
    calls++;
}

static void *recv_tag(ucp_tag_t tag, ucp_tag_recv_callback_t callback) {
    static char room[4];
    return ucp_tag_recv_nb(worker, room, 4, ucp_dt_make_contig(1), tag, -1, callback);
}

static void free_and_go_on(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    ucp_request_free(request);
    send_tag(3), wait_for(recv_tag(3, count));
}

static void await_held(ucp_tag_t tag) {
    ucp_tag_recv_info_t info;
    send_tag(tag);
    while (!ucp_tag_probe_nb(worker, tag, -1, 0, &info)) progress();
}

static void *nested;

static void post_another(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    CHECK(!progressing && status == UCS_OK && info->sender_tag == 11);
    nested = recv_tag(1, count);
}

static void only_a_held_messages_callback_runs_outside_progress(void) {
    await_held(11), await_held(1);
    void *request = recv_tag(11, post_another);
    CHECK(ucp_request_check_status(request) == UCS_OK);
    CHECK(calls == 0 && ucp_request_check_status(nested) == UCS_INPROGRESS);
    ucp_request_free(request), wait_for(nested);
    CHECK(calls == 1);
    recv_tag(2, free_and_go_on), send_tag(2);
    while (calls < 2) progress();
    await_held(1);
    wait_for(ucp_tag_recv_nb(worker, large, 4, ucp_dt_make_contig(1), 1, 0xffff, count));
    CHECK(calls == 3);
}

static void only_free_drops_the_callback(void) {
    calls = 0;
    ucp_request_free(recv_tag(4, count)), ucp_request_release(recv_tag(4, count));
    send_tag(4), send_tag(4), send_tag(4);
    wait_for(recv_tag(4, NULL));
    progress();
    CHECK(calls == 1);
}

static void cancelled(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    CHECK(status == UCS_ERR_CANCELED);
    calls += 10;
}

static void a_cancel_runs_its_own_callback_and_no_other(void) {
    calls = 0;
    await_held(11), await_held(1);
    ucp_request_free(recv_tag(11, post_another));
    void *matched = nested, *unmatched = recv_tag(7, cancelled);
    ucp_request_cancel(worker, unmatched), ucp_request_cancel(worker, matched);
    CHECK(calls == 10);
    ucp_request_free(unmatched), wait_for(matched);
    CHECK(calls == 11);
}

static void a_cancel_finds_the_callers_storage_and_ignores_other_addresses(size_t request_size) {
    char *request = malloc(request_size) + request_size;
    CHECK(ucp_tag_recv_nbr(worker, large, 4, ucp_dt_make_contig(1), 12, -1, request) == UCS_OK);
    ucp_request_cancel(worker, before_a_fault(0) + getpagesize());
    CHECK(ucp_request_check_status(request) == UCS_INPROGRESS);
    ucp_request_cancel(worker, request);
    CHECK(ucp_request_check_status(request) == UCS_ERR_CANCELED);
}

static void requests_are_reused(void) {
    int before = made;
    for (int i = 0; i < 100; i++) ucp_request_free(recv_tag(5, NULL)), send_tag(5), progress();
    CHECK(made < before + 10);
}

static ucs_status_t note(void *name, void *data, size_t length, ucp_ep_h reply, unsigned flags) {
    CHECK(progressing && memcmp(data, large, length) == 0);
    strcat(order, name);
    return UCS_OK;
}

static void a_small_active_message_does_not_overtake_a_large_one(void) {
    memset(large, 7, sizeof large);
    CHECK(ucp_worker_set_am_handler(worker, 1, note, "L", UCP_AM_FLAG_WHOLE_MSG) == UCS_OK);
    CHECK(ucp_worker_set_am_handler(worker, 2, note, "s", UCP_AM_FLAG_WHOLE_MSG) == UCS_OK);
    void *first = ucp_am_send_nb(self, 1, large, sizeof large, ucp_dt_make_contig(1), NULL, 0);
    wait_for(ucp_am_send_nb(self, 2, large, 1, ucp_dt_make_contig(1), NULL, 0)), wait_for(first);
    while (strlen(order) < 2) progress();
    CHECK(strcmp(order, "Ls") == 0);
}

static void an_eager_active_message_does_not_wait_for_its_handler(void) {
    ucp_request_param_t eager = {UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_EAGER};
    wait_for(ucp_am_send_nbx(self, 3, NULL, 0, large, 128 << 10, &eager));
    CHECK(ucp_worker_set_am_handler(worker, 3, note, "e", UCP_AM_FLAG_WHOLE_MSG) == UCS_OK);
    while (!strchr(order, 'e')) progress();
}

static void a_forced_close_ends_only_its_own_sends(ucp_ep_params_t *peer) {
    ucp_request_param_t plain = {0}, force = {UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucp_ep_h forced, flushed;
    CHECK(ucp_ep_create(worker, peer, &forced) == UCS_OK && ucp_ep_create(worker, peer, &flushed) == UCS_OK);
    void *lost = ucp_tag_send_nbx(forced, large, sizeof large, 8, &plain);
    void *kept = ucp_tag_send_sync_nbx(flushed, "data", 4, 9, &plain);
    progress();
    wait_for(ucp_ep_close_nbx(forced, &force));
    void *closing = ucp_ep_close_nbx(flushed, &plain);
    progress();
    CHECK(ucp_request_check_status(lost) == UCS_ERR_CANCELED);
    CHECK(ucp_request_check_status(closing) == UCS_INPROGRESS);
    ucp_request_free(lost), wait_for(recv_tag(9, NULL)), wait_for(kept), wait_for(closing);
}

static void a_close_takes_back_a_send_that_nobody_receives(ucp_ep_params_t *peer) {
    ucp_request_param_t plain = {0};
    ucp_ep_h endpoint;
    CHECK(ucp_ep_create(worker, peer, &endpoint) == UCS_OK);
    void *unmatched = ucp_tag_send_nbx(endpoint, large, sizeof large, 10, &plain);
    void *other = ucp_tag_send_sync_nbx(self, "data", 4, 11, &plain);
    // Neither waits for a receive, and the other endpoint's send is none of the close's business.
    CHECK(ucp_ep_flush(endpoint) == UCS_OK && ucp_worker_flush(worker) == UCS_OK);
    wait_for(ucp_ep_close_nbx(endpoint, &plain));
    CHECK(ucp_request_check_status(unmatched) == UCS_ERR_CANCELED);
    ucp_request_free(unmatched), wait_for(recv_tag(11, NULL)), wait_for(other);
}

static void refusals_have_their_status(ucp_context_h context) {
    ucp_context_h no_context;
    ucp_worker_h no_worker;
    ucp_ep_h no_endpoint;
    ucp_params_t exported = {UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_EXPORTED_MEMH};
    ucp_worker_params_t no_mode = {UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCS_THREAD_MODE_LAST};
    ucp_ep_params_t junk = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, (void *)"\4\0junk"};
    ucp_request_param_t plain = {0};
    ucp_request_param_t gpu = {UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_CUDA};
    CHECK(ucp_init(&exported, NULL, &no_context) == UCS_ERR_UNSUPPORTED);
    CHECK(ucp_worker_create(context, &no_mode, &no_worker) == UCS_ERR_INVALID_PARAM);
    CHECK(ucp_ep_create(worker, &junk, &no_endpoint) == UCS_ERR_INVALID_ADDR);
    CHECK(ucp_worker_arm(worker) == UCS_ERR_INVALID_PARAM);
    CHECK(UCS_PTR_STATUS(ucp_tag_send_nbx(self, large, 1, 0, &gpu)) == UCS_ERR_UNSUPPORTED);
    CHECK(UCS_PTR_STATUS(ucp_tag_send_nbx(self, NULL, 1, 0, &plain)) == UCS_ERR_INVALID_PARAM);
    CHECK(UCS_PTR_STATUS(ucp_tag_send_nbx(NULL, large, 1, 0, &plain)) == UCS_ERR_INVALID_PARAM);
}

int main(void) {
    ucp_context_h context;
    ucp_params_t *params = CUT_AT(ucp_params_t, tag_sender_mask);
    params->field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                         UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP;
    params->features = UCP_FEATURE_TAG | UCP_FEATURE_AM, params->request_size = sizeof(int);
    params->request_init = init, params->request_cleanup = cleanup;
    CHECK(ucp_init(params, NULL, &context) == UCS_OK);

    ucp_context_attr_t *facts = CUT_AT(ucp_context_attr_t, thread_mode);
    facts->field_mask = UCP_ATTR_FIELD_REQUEST_SIZE;
    CHECK(ucp_context_query(context, facts) == UCS_OK && facts->request_size > 0);
    CHECK(ucp_worker_create(context, CUT_AT(ucp_worker_params_t, thread_mode), &worker) == UCS_OK);

    ucp_worker_attr_t *attr = CUT_AT(ucp_worker_attr_t, max_am_header);
    attr->field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS, attr->thread_mode = UCS_THREAD_MODE_LAST;
    CHECK(ucp_worker_query(worker, attr) == UCS_OK && attr->thread_mode == UCS_THREAD_MODE_LAST);

    ucp_ep_params_t *peer = CUT_AT(ucp_ep_params_t, err_mode);
    peer->field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, peer->address = attr->address;
    ucp_ep_h twin;
    CHECK(ucp_ep_create(worker, peer, &self) == UCS_OK && ucp_ep_create(worker, peer, &twin) == UCS_OK);
    // Closing one endpoint leaves the other to the same peer open.
    wait_for(ucp_tag_send_nb(twin, "data", 4, ucp_dt_make_contig(1), 0, NULL));
    ucp_ep_destroy(twin);

    only_a_held_messages_callback_runs_outside_progress();
    only_free_drops_the_callback();
    a_cancel_runs_its_own_callback_and_no_other();
    a_cancel_finds_the_callers_storage_and_ignores_other_addresses(facts->request_size);
    requests_are_reused();
    a_small_active_message_does_not_overtake_a_large_one();
    an_eager_active_message_does_not_wait_for_its_handler();
    a_forced_close_ends_only_its_own_sends(peer);
    a_close_takes_back_a_send_that_nobody_receives(peer);
    refusals_have_their_status(context);

    ucp_worker_release_address(worker, attr->address);
    ucp_worker_destroy(worker), ucp_cleanup(context);
    CHECK(made > 0 && cleaned == made);
    puts("passed");
}
