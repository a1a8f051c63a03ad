//! Whatever parses as a key is written back the same.

use ucr_core::{Key, internal};

/// Returns whether `data` was a key, or the body of one.
pub fn run(data: &[u8]) -> bool {
    let mut parsed = false;
    for bytes in [data, &internal::seal(*b"ucrK", data)] {
        if let Ok(key) = Key::from_bytes(bytes) {
            assert_eq!(key.to_bytes(), bytes);
            assert_eq!(key.to_string().parse::<Key>().unwrap(), key);
            parsed = true;
        }
    }
    _ = String::from_utf8_lossy(data).parse::<Key>();
    parsed
}
