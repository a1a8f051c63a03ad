/* Uses what ucx_perftest takes from libucs, through UCX's own headers and macros. */
#include <assert.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <ucs/config/global_opts.h>
#include <ucs/datastruct/string_buffer.h>
#include <ucs/datastruct/string_set.h>
#include <ucs/debug/log_def.h>
#include <ucs/memory/memory_type.h>
#include <ucs/sys/sock.h>
#include <ucs/sys/string.h>

_Static_assert(sizeof(ucs_global_opts_t) < 2048, "ucr has 4096 bytes, to leave room");
_Static_assert(UCS_NO == 0 && UCS_YES == 1 && UCS_TRY == 2, "");
_Static_assert(UCS_LOG_LEVEL_WARN == 2 && UCS_LOG_LEVEL_TRACE_POLL == 11, "");
_Static_assert(UCS_CONFIG_PRINT_HEADER == 2 && UCS_CONFIG_PRINT_DOC == 4, "");
_Static_assert(UCS_CONFIG_PRINT_COMMENT_DEFAULT == 16 && UCS_ERR_NO_DEVICE == -14, "");

/* The installed headers use this one without defining it. */
#define ucs_alloca __builtin_alloca

#define SAME(a, b) assert(!strcmp(a, b))

/* Enough of both kinds that some arguments are on the stack. */
#define FORMAT "%s %d %d %d %d %d %d %ld %g %g %g %g %g %g %g %g %g %g %s"
#define MANY "a", 1, 2, 3, 4, 5, 6, 1L << 40, .1, .2, .3, .4, .5, .6, .7, .8, .9, 1.5, "z"

static void strings(void) {
    char expected[128], text[128];
    snprintf(expected, sizeof expected, FORMAT, MANY);
    ucs_snprintf_safe(text, sizeof text, FORMAT, MANY);
    SAME(text, expected);
    ucs_snprintf_zero(text, 6, "%d", 12);
    assert(!memcmp(text, "12\0\0\0\0003", 7));
    SAME(ucs_strncpy_safe(text, "abcdef", 4), "abc");

    UCS_STRING_BUFFER_ONSTACK(fixed, 8);
    SAME(ucs_string_buffer_cstr(&fixed), "");
    for (int i = 0; i < 5; i++) ucs_string_buffer_appendf(&fixed, "%d,", i);
    SAME(ucs_string_buffer_cstr(&fixed), "0,1,2,3");

    ucs_string_buffer_t growing = UCS_STRING_BUFFER_INITIALIZER;
    ucs_string_set_t set;
    ucs_string_set_init(&set);
    for (int i = 0; i < 3; i++) assert(ucs_string_set_add(&set, i % 2 ? "a" : "b") == UCS_OK);
    assert(kh_size(&set) == 2);
    assert(ucs_string_set_print_sorted(&set, &growing, "+") == UCS_OK);
    ucs_string_buffer_appendf(&growing, FORMAT, MANY);
    assert(!strncmp(ucs_string_buffer_cstr(&growing), "a+b", 3));
    SAME(ucs_string_buffer_cstr(&growing) + 3, expected);
    ucs_string_set_cleanup(&set);
    ucs_string_buffer_cleanup(&growing);

    SAME(ucs_memory_type_names[UCS_MEMORY_TYPE_HOST], "host");
    SAME(ucs_memory_type_names[UCS_MEMORY_TYPE_LAST], "unknown");
}

static void addresses(void) {
    const char *cases[][2] = {{"127.0.0.1", "127.0.0.1:7"}, {"::1", "[::1]:7"}, {"[::1]:9", "[::1]:9"}};
    struct sockaddr_storage address;
    char text[64];
    for (int i = 0; i < 3; i++) {
        assert(ucs_sock_ipportstr_to_sockaddr(cases[i][0], 7, &address) == UCS_OK);
        SAME(ucs_sockaddr_str((struct sockaddr *)&address, text, sizeof text), cases[i][1]);
    }
    uint16_t port;
    assert(ucs_sock_port_from_string("65536", &port) == UCS_ERR_INVALID_ADDR);
}

double ucs_get_cpu_clocks_per_sec(void);

static double by_counter(void) {
    uint64_t ticks;
#ifdef __x86_64__
    extern int ucs_arch_x86_enable_rdtsc;
    void ucs_x86_init_tsc_freq(void);
    if (ucs_arch_x86_enable_rdtsc == UCS_TRY) ucs_x86_init_tsc_freq();
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    ticks = ucs_arch_x86_enable_rdtsc ? __builtin_ia32_rdtsc() : now.tv_sec * 1000000 + now.tv_nsec / 1000;
#else
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
#endif
    return ticks / ucs_get_cpu_clocks_per_sec();
}

static double by_kernel(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* One span of the kernel's clock encloses the counter's and one lies within it, whatever the load. */
static void clock_rate(void) {
    by_counter();
    double outer = by_kernel(), counted = by_counter(), inner = by_kernel();
    usleep(50000);
    inner = by_kernel() - inner, counted = by_counter() - counted, outer = by_kernel() - outer;
    assert(counted > inner * 0.99 && counted < outer * 1.01);
}

int main(void) {
    strings();
    addresses();
    clock_rate();
    assert(ucs_global_opts.log_component.log_level == UCS_LOG_LEVEL_WARN);
    ucs_log_dispatch("a/b.c", 7, "f", UCS_LOG_LEVEL_WARN, &ucs_global_opts.log_component, "%d %g", 1, 2.5);
}
