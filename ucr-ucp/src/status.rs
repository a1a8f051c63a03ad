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
}

pub fn status_of(error: &Error) -> ucs_status_t {
    match error.kind() {
        ErrorKind::Truncated { .. } => UCS_ERR_MESSAGE_TRUNCATED,
        ErrorKind::Cancelled => UCS_ERR_CANCELED,
        ErrorKind::Config | ErrorKind::InvalidInput => UCS_ERR_INVALID_PARAM,
        ErrorKind::Access => UCS_ERR_INVALID_ADDR,
        ErrorKind::TimedOut => UCS_ERR_TIMED_OUT,
        ErrorKind::Unreachable => UCS_ERR_UNREACHABLE,
        ErrorKind::Rejected => UCS_ERR_REJECTED,
        ErrorKind::Closed | ErrorKind::PeerLost => UCS_ERR_CONNECTION_RESET,
        ErrorKind::Resource => UCS_ERR_NO_MEMORY,
        _ => UCS_ERR_IO_ERROR,
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        match status_of(&error) {
            // These two are results that a correct program asks for.
            status @ (UCS_ERR_MESSAGE_TRUNCATED | UCS_ERR_CANCELED) => Self(status),
            status => Self::new(status, error),
        }
    }
}

/// Programs on UCXX match the words for unreachable, truncated and timed-out endpoints.
#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: ucs_status_t) -> *const c_char {
    match status {
        UCS_OK => c"Success",
        UCS_INPROGRESS => c"In progress",
        UCS_ERR_NO_MESSAGE => c"No message is waiting",
        UCS_ERR_NO_RESOURCE => c"Not possible just now",
        UCS_ERR_IO_ERROR => c"Input or output failed",
        UCS_ERR_NO_MEMORY => c"Out of memory or another resource",
        UCS_ERR_INVALID_PARAM => c"Invalid parameter",
        UCS_ERR_UNREACHABLE => c"Destination is unreachable",
        UCS_ERR_INVALID_ADDR => c"Invalid address",
        UCS_ERR_NOT_IMPLEMENTED => c"Not implemented",
        UCS_ERR_MESSAGE_TRUNCATED => c"Message truncated",
        UCS_ERR_NO_PROGRESS => c"No progress",
        UCS_ERR_BUFFER_TOO_SMALL => c"The buffer is too small",
        UCS_ERR_NO_ELEM => c"No such element",
        UCS_ERR_SOME_CONNECTS_FAILED => c"Some connections failed",
        UCS_ERR_NO_DEVICE => c"No such device",
        UCS_ERR_BUSY => c"Busy or in use",
        UCS_ERR_CANCELED => c"Cancelled",
        UCS_ERR_SHMEM_SEGMENT => c"Shared memory failed",
        UCS_ERR_ALREADY_EXISTS => c"It exists already",
        UCS_ERR_OUT_OF_RANGE => c"Out of range",
        UCS_ERR_TIMED_OUT => c"Timed out",
        UCS_ERR_EXCEEDS_LIMIT => c"Beyond a limit",
        UCS_ERR_UNSUPPORTED => c"Not supported by ucr",
        UCS_ERR_REJECTED => c"Rejected by the peer",
        UCS_ERR_NOT_CONNECTED => c"Not connected",
        UCS_ERR_CONNECTION_RESET => c"The peer is lost, or has closed the connection",
        UCS_ERR_ENDPOINT_TIMEOUT => c"Endpoint timeout",
        _ => c"Unknown status",
    }
    .as_ptr()
}
