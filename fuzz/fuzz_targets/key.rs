#![no_main]

#[path = "../../tests/fuzz/key.rs"]
mod key;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = key::run(data);
});
