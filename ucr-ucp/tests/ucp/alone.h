// For the programs in which one worker waits for its own requests.
#include <stdlib.h>
#include <ucp/api/ucp.h>

#define CHECK(condition) \
    ((condition) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1), 0))

static ucp_worker_h worker;

static void wait_for(void *request) {
    CHECK(!UCS_PTR_IS_ERR(request));
    if (!request) return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS) ucp_worker_progress(worker);
    CHECK(ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
}
