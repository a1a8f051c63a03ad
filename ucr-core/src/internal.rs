//! Ways in for the fuzz targets and the micro-benchmarks. Outside the compatibility promise.

use ucr_transports::frame::Header;

use crate::select::{Attach, Meeting, Side, select};
use crate::wireup::envelope::Envelope;
use crate::wireup::message::Message;
use crate::{Endpoint, Facts, Lane, Lanes};

/// Wraps `body` as an address or key is, with the checksum that a fuzzer would never find.
pub fn seal(magic: [u8; 4], body: &[u8]) -> Vec<u8> {
    Envelope { noun: "value", magic, version: 1 }.seal(body)
}

/// Decodes a handshake message and encodes it again.
pub fn recode_handshake(header: Header, body: &[u8]) -> Option<(Header, Vec<u8>)> {
    Message::decode(header, body).ok().map(|message| message.encode())
}

/// Offers any frame to the endpoint's lane, past every check.
pub fn send_frame(endpoint: &Endpoint, header: Header, payload: &[u8]) {
    endpoint.send_frame(header, payload);
}

/// Selects the lanes between two local processes with these facts, whose trial reads gave `errno`.
pub fn select_local(facts: &Facts, errno: Option<i32>) -> Lanes {
    let side = Side {
        facts,
        lanes: Lane::ALL.into_iter().collect(),
        attach: errno.map_or(Attach::Works, Attach::Failed),
    };
    select(side, side, Meeting::SharedMemory)
}
