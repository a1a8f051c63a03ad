//! Whatever parses as an address is written back the same.
#![no_main]

use ucr_core::{Address, internal};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for bytes in [data, &internal::seal(*b"ucrA", data)] {
        if let Ok(address) = Address::from_bytes(bytes) {
            assert_eq!(address.to_bytes(), bytes);
            assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
        }
    }
    _ = String::from_utf8_lossy(data).parse::<Address>();
});
