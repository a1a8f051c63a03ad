//! Any byte stream, cut anywhere, is handshake messages or junk, and what is written can be read.

use ucr_core::internal::recode_handshake;
use ucr_transports::deframer::Deframer;

/// Returns whether `data` held a handshake message.
pub fn run(data: &[u8]) -> bool {
    let mut parsed = false;
    let Some((&cut, mut stream)) = data.split_first() else { return parsed };
    let mut deframer = Deframer::default();
    while !stream.is_empty() {
        let spare = deframer.spare();
        let count = spare.len().min(stream.len()).min(usize::from(cut) + 1);
        assert!(count > 0, "the deframer is stuck");
        spare[..count].copy_from_slice(stream.split_off(..count).unwrap());
        deframer.advance(0, count);
        loop {
            // SAFETY: the frame is dropped within this iteration.
            let Ok(frame) = (unsafe { deframer.next_frame() }) else { return parsed };
            let Some(mut frame) = frame else { break };
            if let Some((header, body)) = recode_handshake(frame.header, &frame.take_vec()) {
                assert_eq!(recode_handshake(header, &body).unwrap().0, header);
                parsed = true;
            }
        }
    }
    parsed
}
