//! Every tag and handler id in use, in one place because company must never match a test's messages.

pub const PING: u64 = 1;
pub const DATA: u64 = 2;
pub const ACKNOWLEDGEMENT: u64 = 3;
pub const KEY: u64 = 4;
pub const TURN: u64 = 5;
pub const ENTERED: u64 = 6;
pub const EXCHANGE: u64 = 1 << 8;
pub const ALL_SENT: u64 = 2 << 8;
/// `quiet_latency` puts the kind of a message in the low byte.
pub const QUIET_TEST: u64 = 3 << 8;
pub const FIRST_HELD: u64 = 1 << 62;
pub const FIRST_POSTED: u64 = 1 << 63;

pub const PING_HANDLER: u16 = 1;
pub const FIRST_OTHER_HANDLER: u16 = 2;
