#![no_main]

#[path = "../../tests/fuzz/address.rs"]
mod address;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = address::run(data);
});
