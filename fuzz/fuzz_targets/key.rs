//! Whatever parses as a key is written back the same.
#![no_main]

use ucr_core::{Key, internal};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for bytes in [data, &internal::seal(*b"ucrK", data)] {
        if let Ok(key) = Key::from_bytes(bytes) {
            assert_eq!(key.to_bytes(), bytes);
            assert_eq!(key.to_string().parse::<Key>().unwrap(), key);
        }
    }
    _ = String::from_utf8_lossy(data).parse::<Key>();
});
