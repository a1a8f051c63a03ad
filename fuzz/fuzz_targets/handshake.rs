//! Any byte stream, cut anywhere, is handshake messages or junk, and what is written can be read.
#![no_main]

use ucr_core::internal::recode_handshake;
use ucr_transports::deframer::Deframer;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&cut, mut stream)) = data.split_first() else { return };
    let mut deframer = Deframer::default();
    while !stream.is_empty() {
        let spare = deframer.spare();
        let count = spare.len().min(stream.len()).min(usize::from(cut) + 1);
        assert!(count > 0, "the deframer is stuck");
        spare[..count].copy_from_slice(stream.split_off(..count).unwrap());
        deframer.advance(0, count);
        loop {
            // SAFETY: the frame is dropped within this iteration.
            let Ok(frame) = (unsafe { deframer.next_frame() }) else { return };
            let Some(mut frame) = frame else { break };
            if let Some((header, body)) = recode_handshake(frame.header, &frame.take_vec()) {
                assert_eq!(recode_handshake(header, &body).unwrap().0, header);
            }
        }
    }
});
