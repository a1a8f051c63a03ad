//! Statuses. One holds no cause, so the cause goes to the log.

use std::ffi::c_char;
use std::fmt::Display;

use ucr::{Error, ErrorKind};

use crate::abi::*;

/// An error status whose cause has been logged.
#[derive(Debug)]
pub struct Failure(pub ucs_status_t);

pub type Outcome<T> = Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn new(status: ucs_status_t, cause: impl Display) -> Self {
        tracing::error!("{cause}");
        Self(status)
    }

    #[cold]
    pub fn invalid(cause: impl Display) -> Self {
        Self::new(UCS_ERR_INVALID_PARAM, cause)
    }

    #[cold]
    pub fn unsupported(what: impl Display) -> Self {
        tracing::warn!("ucr does not support {what}");
        Self(UCS_ERR_UNSUPPORTED)
    }

    /// Like `unsupported`, but quietly, for what clients try before they choose another way.
    #[cold]
    pub fn declined(what: impl Display) -> Self {
        tracing::info!("ucr does not support {what}");
        Self(UCS_ERR_UNSUPPORTED)
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            // These two are results that a correct program asks for.
            ErrorKind::Truncated { .. } => return Self(UCS_ERR_MESSAGE_TRUNCATED),
            ErrorKind::Cancelled => return Self(UCS_ERR_CANCELED),
            ErrorKind::Config | ErrorKind::InvalidInput => UCS_ERR_INVALID_PARAM,
            ErrorKind::TimedOut => UCS_ERR_TIMED_OUT,
            ErrorKind::Unreachable => UCS_ERR_UNREACHABLE,
            ErrorKind::Rejected => UCS_ERR_REJECTED,
            ErrorKind::Closed => UCS_ERR_NOT_CONNECTED,
            ErrorKind::PeerLost => UCS_ERR_CONNECTION_RESET,
            ErrorKind::Resource => UCS_ERR_NO_MEMORY,
            _ => UCS_ERR_IO_ERROR,
        };
        Self::new(status, error)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: ucs_status_t) -> *const c_char {
    match status {
        UCS_OK => c"Success",
        UCS_INPROGRESS => c"In progress",
        UCS_ERR_IO_ERROR => c"Input or output failed",
        UCS_ERR_NO_MEMORY => c"Out of memory or another resource",
        UCS_ERR_INVALID_PARAM => c"Invalid parameter",
        UCS_ERR_UNREACHABLE => c"No lane reaches the peer",
        UCS_ERR_INVALID_ADDR => c"Invalid address",
        UCS_ERR_MESSAGE_TRUNCATED => c"Message truncated",
        UCS_ERR_CANCELED => c"Cancelled",
        UCS_ERR_TIMED_OUT => c"Timed out",
        UCS_ERR_UNSUPPORTED => c"Not supported by ucr",
        UCS_ERR_REJECTED => c"Rejected by the peer",
        UCS_ERR_NOT_CONNECTED => c"The connection is closed",
        UCS_ERR_CONNECTION_RESET => c"The peer is lost",
        _ => c"A status that ucr does not produce",
    }
    .as_ptr()
}
