// Memory, keys, puts, gets and atomics. The child owns the memory, and makes no call while it is used.
#include <sys/mman.h>
#include <time.h>

#include "pair.h"

static ucp_ep_h peer;
static int is_local;

struct shared {
    ucp_mem_h memory;
    ucp_rkey_h key;
    char *start;
};

static struct shared share(void *address, size_t length, unsigned flags, unsigned rights) {
    struct shared it = {0};
    char packed[256];
    if (child) {
        hear(&it.start, sizeof it.start), hear(packed, sizeof packed);
        OK(ucp_ep_rkey_unpack(peer, packed, &it.key));
        return it;
    }
    ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                       UCP_MEM_MAP_PARAM_FIELD_FLAGS | (rights ? UCP_MEM_MAP_PARAM_FIELD_PROT : 0),
                                   address, length, flags, rights};
    ucp_mem_attr_t facts = {UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    void *key;
    size_t key_length;
    OK(ucp_mem_map(context, &params, &it.memory));
    OK(ucp_mem_query(it.memory, &facts));
    CHECK(facts.length == length && (!address || facts.address == address));
    it.start = facts.address;
    OK(ucp_rkey_pack(context, it.memory, &key, &key_length));
    tell(&it.start, sizeof it.start), tell(key, key_length);
    ucp_rkey_buffer_release(key);
    return it;
}

static void unshare_it(struct shared it) {
    if (child) ucp_rkey_destroy(it.key);
    else OK(ucp_mem_unmap(context, it.memory));
}

// The owner waits outside the library until the parent has come here.
static void hand_back(void) {
    char byte = 0;
    child ? tell(&byte, 1) : hear(&byte, 1);
}

static uint64_t fetch(struct shared it, uint64_t at, int width, ucp_atomic_op_t op, uint64_t operand, uint64_t reply) {
    ucp_request_param_t param = {UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                 .datatype = ucp_dt_make_contig(width), .reply_buffer = &reply};
    WAIT(ucp_atomic_op_nbx(peer, op, &operand, 1, at, it.key, &param));
    return reply;
}

static void every_atomic_works(struct shared it, int width) {
    uint64_t at = ((uint64_t)it.start + 7) / 8 * 8, zero = 0, one = 1, last = 0;
    ucp_request_param_t no_reply = {UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(width)};
    OK(ucp_put(peer, &zero, 8, at, it.key)), OK(ucp_worker_fence(worker));
    CHECK(fetch(it, at, width, UCP_ATOMIC_OP_ADD, 12, 0) == 0);
    CHECK(fetch(it, at, width, UCP_ATOMIC_OP_AND, 6, 0) == 12);
    CHECK(fetch(it, at, width, UCP_ATOMIC_OP_OR, 3, 0) == 4);
    CHECK(fetch(it, at, width, UCP_ATOMIC_OP_XOR, 9, 0) == 7);
    CHECK(fetch(it, at, width, UCP_ATOMIC_OP_SWAP, 20, 0) == 14);
    CHECK(fetch(it, at, width, UCP_ATOMIC_OP_CSWAP, 21, 30) == 20);
    CHECK(fetch(it, at, width, UCP_ATOMIC_OP_CSWAP, 20, 40) == 20);
    for (int i = 0; i < 3000; i++) CHECK(!ucp_atomic_op_nbx(peer, UCP_ATOMIC_OP_ADD, &one, 1, at, it.key, &no_reply));
    OK(ucp_atomic_post(peer, UCP_ATOMIC_POST_OP_OR, 1 << 20, width, at, it.key)), OK(ucp_worker_fence(worker));
    // A flush covers the old value of an operation whose request is gone.
    void *request = ucp_atomic_fetch_nb(peer, UCP_ATOMIC_FETCH_OP_SWAP, 5, &last, width, at, it.key, NULL);
    if (request) ucp_request_free(request);
    OK(ucp_worker_flush(worker));
    CHECK(last == (3040 | 1 << 20));
    uint32_t old;
    OK(ucp_atomic_cswap32(peer, 5, 6, at, it.key, &old)), CHECK(old == 5);
    OK(ucp_atomic_fadd64(peer, 1, at, it.key, &last)), CHECK(last == 6);
}

static void is_reached(void *address, unsigned flags, int is_mapped) {
    struct shared it = share(address, LARGE, flags, 0);
    if (child) {
        char *bytes = patterned(1, LARGE), *copy = calloc(LARGE, 1), *pointer;
        uint64_t at = (uint64_t)it.start;
        CHECK(ucp_put_nbi(peer, bytes, LARGE, at, it.key) >= 0), OK(ucp_worker_fence(worker));
        CHECK(ucp_get_nbi(peer, copy, LARGE, at, it.key) >= 0), OK(ucp_ep_flush(peer));
        CHECK(has_pattern(copy, 1, LARGE));
        every_atomic_works(it, 4), every_atomic_works(it, 8);
        CHECK(ucp_rkey_ptr(it.key, at + 100, (void **)&pointer) == (is_mapped ? UCS_OK : UCS_ERR_UNREACHABLE));
        CHECK(!is_mapped || *pointer == bytes[100]);
        bytes = patterned(2, LARGE);
        ucp_dt_iov_t parts[] = {{bytes, 5}, {NULL, 0}, {bytes + 5, LARGE - 5}};
        ucp_request_param_t scattered = {UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};
        WAIT(ucp_put_nbx(peer, parts, 3, at, it.key, &scattered));
        WAIT(ucp_put_nbx(peer, bytes, 0, 0, it.key, &PLAIN));
        CHECK(status_of(ucp_put_nbx(peer, bytes, 1, 0, it.key, &PLAIN)) == UCS_ERR_INVALID_ADDR);
        WAIT(ucp_worker_flush_nbx(worker, &PLAIN));
    }
    hand_back();
    CHECK(child || has_pattern(it.start, 2, LARGE));
    unshare_it(it);
}

static void empty_memory_has_a_key(void) {
    struct shared it = share(NULL, 0, 0, 0);
    if (child) {
        WAIT(ucp_put_nbx(peer, NULL, 0, 0, it.key, &PLAIN));
        CHECK(ucp_get(peer, &it, 1, 0, it.key) == UCS_ERR_INVALID_ADDR);
    }
    unshare_it(it);
}

static void what_a_key_does_not_allow_fails(void) {
    uint64_t word = 0;
    struct shared it = share(NULL, 64, UCP_MEM_MAP_ALLOCATE, UCP_MEM_MAP_PROT_REMOTE_READ);
    if (child) {
        uint64_t at = (uint64_t)it.start;
        OK(ucp_get(peer, &word, 8, at + 56, it.key));
        CHECK(ucp_get(peer, &word, 8, at + 57, it.key) == UCS_ERR_INVALID_ADDR);
        CHECK(ucp_get(peer, &word, 8, at - 1, it.key) == UCS_ERR_INVALID_ADDR);
        CHECK(ucp_put(peer, &word, 8, at, it.key) == UCS_ERR_INVALID_ADDR);
        CHECK(ucp_get(peer, &word, 8, at, NULL) == UCS_ERR_INVALID_PARAM);
    }
    hand_back(), unshare_it(it);

    // Nobody is given the result of an implicit operation, so the next flush has it.
    it = share(&word, 8, 0, 0);
    if (!child) unshare_it(it);
    meet();
    if (child) {
        CHECK(ucp_get_nbi(peer, &word, 8, (uint64_t)it.start, it.key) == UCS_INPROGRESS);
        for (int turn = 0; turn < 100000; turn++) ucp_worker_progress(worker);
        CHECK(ucp_ep_flush(peer) == UCS_ERR_INVALID_ADDR), OK(ucp_ep_flush(peer));
        unshare_it(it);
    }
}

// The owner is stopped for longer than a close waits for receives.
static void a_close_waits_for_a_slow_owner(void) {
    struct shared it = share(calloc(LARGE, 1), LARGE, 0, 0);
    if (child) {
        ucp_ep_h closing = to_peer((ucp_ep_params_t){0});
        char *bytes = patterned(3, LARGE);
        CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, NULL, WUNTRACED) == child);
        for (int at = 0; at < LARGE; at += 1024) CHECK(ucp_put_nbi(closing, bytes + at, 1024, (uint64_t)it.start + at, it.key) >= 0);
        void *request = ucp_ep_close_nbx(closing, &PLAIN);
        for (time_t end = time(NULL) + 3; time(NULL) < end; usleep(1000)) ucp_worker_progress(worker);
        CHECK(kill(child, SIGCONT) == 0), WAIT(request);
    }
    hand_back();
    CHECK(child || has_pattern(it.start, 3, LARGE));
    unshare_it(it);
}

int main(int count, char **arguments) {
    is_local = strcmp(arguments[1], "tcp") != 0;
    start(UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64, (ucp_worker_params_t){0});
    peer = to_peer((ucp_ep_params_t){0});
    is_reached(NULL, UCP_MEM_MAP_ALLOCATE, is_local);
    is_reached(malloc(LARGE + 3) + 3, 0, 0);
    // OSHMEM reserves the range first. The page after it is not the library's to take.
    char *reserved = mmap(NULL, LARGE + getpagesize(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    reserved[LARGE] = 42;
    is_reached(reserved, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED, is_local);
    CHECK(reserved[LARGE] == 42);
    empty_memory_has_a_key();
    what_a_key_does_not_allow_fails();
    a_close_waits_for_a_slow_owner();
    finish();
}
