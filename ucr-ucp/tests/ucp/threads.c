// Threads share one worker, and each keeps making endpoints to it, requests and callbacks.
// A launcher may bind a rank to one core, where its threads would seldom meet in the library.
#include <pthread.h>

#include "alone.h"

enum { THREADS = 4, ROUNDS = 20000 };
static ucp_ep_params_t self = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
// Only callbacks count here, and they run under the worker's lock.
static int calls;

static void count(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    CHECK(ucp_request_check_status(request) == UCS_OK);
    calls++;
}

static void *exchange(void *number) {
    ucp_tag_t tag = (long)number;
    for (int round = 0; round < ROUNDS; round++) {
        int received = -1;
        ucp_ep_h endpoint;
        CHECK(ucp_ep_create(worker, &self, &endpoint) == UCS_OK);
        void *receive = ucp_tag_recv_nb(worker, &received, 1, ucp_dt_make_contig(sizeof round), tag, -1, count);
        wait_for(ucp_tag_send_sync_nb(endpoint, &round, 1, ucp_dt_make_contig(sizeof round), tag, NULL));
        wait_for(receive), ucp_ep_destroy(endpoint);
        CHECK(received == round);
    }
    return NULL;
}

int main(void) {
    ucp_context_h context;
    ucp_params_t params = {UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG};
    ucp_worker_params_t shared = {UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI};
    ucp_worker_attr_t attr = {UCP_WORKER_ATTR_FIELD_THREAD_MODE | UCP_WORKER_ATTR_FIELD_ADDRESS};
    CHECK(ucp_init(&params, NULL, &context) == UCS_OK && ucp_worker_create(context, &shared, &worker) == UCS_OK);
    CHECK(ucp_worker_query(worker, &attr) == UCS_OK && attr.thread_mode == UCS_THREAD_MODE_MULTI);
    self.address = attr.address;

    pthread_t all[THREADS];
    for (long i = 0; i < THREADS; i++) CHECK(pthread_create(&all[i], NULL, exchange, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) pthread_join(all[i], NULL);
    CHECK(calls == THREADS * ROUNDS);

    ucp_worker_release_address(worker, attr.address), ucp_worker_destroy(worker), ucp_cleanup(context);
    puts("passed");
}
