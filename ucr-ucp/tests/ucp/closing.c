// One process sends, closes its endpoints and exits, while its peer makes no call.
// MPI cannot show this, since all of its ranks close together in MPI_Finalize.
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "alone.h"

enum { ENDPOINTS = 3, SIZE = 1000 };
static const ucp_request_param_t PLAIN;

// Only a flush or the close makes progress, so the first has to wait for the connection too.
static void send_and_close(int from_peer) {
    char address[4096], bytes[SIZE];
    CHECK(read(from_peer, address, sizeof address) > 0);
    ucp_ep_params_t peer = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, (void *)address};
    ucp_ep_h endpoints[ENDPOINTS];
    for (int i = 0; i < ENDPOINTS; i++) CHECK(ucp_ep_create(worker, &peer, &endpoints[i]) == UCS_OK);
    for (int i = 0; i < ENDPOINTS; i++) {
        void *send = ucp_tag_send_nbx(endpoints[i], memset(bytes, 1 + i, SIZE), SIZE, i, &PLAIN);
        wait_for(i == 0 ? ucp_ep_flush_nbx(endpoints[i], &PLAIN) : NULL);
        wait_for(ucp_ep_close_nb(endpoints[i], i == 0 ? UCP_EP_CLOSE_MODE_FORCE : UCP_EP_CLOSE_MODE_FLUSH));
        CHECK(!send || ucp_request_check_status(send) == UCS_OK);
        wait_for(send);
    }
}

static void receive_after_the_exit(int to_peer) {
    ucp_address_t *address;
    size_t length;
    int status;
    CHECK(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
    CHECK(write(to_peer, address, length) == length);
    ucp_worker_release_address(worker, address);
    CHECK(wait(&status) > 0 && status == 0);
    for (int i = 0; i < ENDPOINTS; i++) {
        char bytes[SIZE] = {0};
        wait_for(ucp_tag_recv_nbx(worker, bytes, SIZE, i, -1, &PLAIN));
        for (int at = 0; at < SIZE; at++) CHECK(bytes[at] == 1 + i);
    }
    puts("passed");
}

int main(void) {
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    CHECK(child >= 0);
    ucp_context_h context;
    ucp_params_t params = {UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG};
    CHECK(ucp_init(&params, NULL, &context) == UCS_OK);
    CHECK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
    child ? receive_after_the_exit(ends[1]) : send_and_close(ends[0]);
    ucp_worker_destroy(worker), ucp_cleanup(context);
}
