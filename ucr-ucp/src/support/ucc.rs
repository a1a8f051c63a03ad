//! The internals of `libucs` that UCC imports. Open MPI links UCC, but uses it only when asked to.
//!
//! UCC starts by parsing its settings, so declining that keeps it from reaching the rest.

use std::io::Write;

use crate::abi::*;

unsupported! {
    ucs_status_t: ucs_config_parser_fill_opts ucs_config_parser_set_value;
}

/// Exports data that UCC points to, and only the functions below would read.
macro_rules! unread {
    ($($name:ident: $words:literal,)*) => {$(
        #[unsafe(no_mangle)]
        static $name: [usize; $words] = [0; $words];
    )*};
}

unread! {
    ucs_config_array_string: 8,
    ucs_log_level_names: 14,
    ucs_profile_mode_names: 3,
    void_class: 5,
}

/// Exports functions that end the process, since few of them could report a failure to their caller.
macro_rules! unreached {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> ! {
            _ = writeln!(std::io::stderr(), "ucr does not support {}", stringify!($name));
            std::process::abort()
        }
    )*};
}

unreached! {
    ucs_config_clone_allow_list ucs_config_clone_array ucs_config_clone_int
    ucs_config_clone_log_comp ucs_config_clone_string ucs_config_clone_table ucs_config_clone_uint
    ucs_config_clone_ulong ucs_config_doc_nop ucs_config_help_allow_list ucs_config_help_array
    ucs_config_help_bitmap ucs_config_help_enum ucs_config_help_generic ucs_config_help_table
    ucs_config_parser_print_opts ucs_config_parser_release_opts ucs_config_release_allow_list
    ucs_config_release_array ucs_config_release_nop ucs_config_release_string
    ucs_config_release_table ucs_config_sprintf_allow_list ucs_config_sprintf_array
    ucs_config_sprintf_bitmap ucs_config_sprintf_bool ucs_config_sprintf_enum
    ucs_config_sprintf_memunits ucs_config_sprintf_string ucs_config_sprintf_uint
    ucs_config_sprintf_ulong ucs_config_sprintf_ulunits ucs_config_sscanf_allow_list
    ucs_config_sscanf_array ucs_config_sscanf_bitmap ucs_config_sscanf_bool ucs_config_sscanf_enum
    ucs_config_sscanf_memunits ucs_config_sscanf_string ucs_config_sscanf_table
    ucs_config_sscanf_uint ucs_config_sscanf_ulong ucs_config_sscanf_ulunits ucs_get_system_id
    ucs_memunits_range_str ucs_memunits_to_str ucs_mpool_cleanup ucs_mpool_get
    ucs_mpool_hugetlb_free ucs_mpool_hugetlb_malloc ucs_mpool_init ucs_mpool_params_reset
    ucs_mpool_put ucs_profile_cleanup ucs_profile_init ucs_recursive_spinlock_destroy
    ucs_spinlock_destroy ucs_str_to_memunits ucs_strncpy_safe
}
