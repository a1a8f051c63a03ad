//! Whatever parses as an address is written back the same.

use ucr_core::{Address, internal};

/// Returns whether `data` was an address, or the body of one.
pub fn run(data: &[u8]) -> bool {
    let mut parsed = false;
    for bytes in [data, &internal::seal(*b"ucrA", data)] {
        if let Ok(address) = Address::from_bytes(bytes) {
            assert_eq!(address.to_bytes(), bytes);
            assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
            parsed = true;
        }
    }
    _ = String::from_utf8_lossy(data).parse::<Address>();
    parsed
}
