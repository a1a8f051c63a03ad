/* The libpmix of a job of one. The call that UNANSWERED names never returns. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct { uint16_t type; union { uint32_t number; struct { char *start; size_t len, spare; }; }; } Value;

static Value card;

static int answer(const char *call) {
    const char *unanswered = getenv("UNANSWERED");
    while (unanswered && !strcmp(unanswered, call)) pause();
    return 0;
}

static Value copy(Value value) {
    value.start = memcpy(malloc(value.len), value.start, value.len);
    return value;
}

int PMIx_Init(void *me, void *info, size_t count) { return answer("init"); }
int PMIx_Finalize(void *info, size_t count) { return answer("finalize"); }
int PMIx_Commit(void) { return answer("commit"); }
int PMIx_Abort(int code, char *text, void *ranks, size_t count) { return -1; }
int PMIx_Get_nb(void *rank, char *key, void *info, size_t count, void *done, void *data) { return -1; }
const char *PMIx_Error_string(int status) { return "ERROR"; }

int PMIx_Put(uint8_t scope, char *key, Value *value) {
    card = copy(*value);
    return answer("put");
}

int PMIx_Fence_nb(void *ranks, size_t n, void *info, size_t count, void done(int, void *), void *data) {
    done(0, data);
    return 0;
}

int PMIx_Get(void *rank, char *key, void *info, size_t count, Value **value) {
    *value = malloc(sizeof(Value));
    **value = strcmp(key, "pmix.job.size") ? copy(card) : (Value){.type = 14, .number = 1};
    return answer(key);
}
