//! How the programs end: a message on standard error and an exit code.

use std::io::{self, Write};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use ucr::ErrorKind;

/// A launcher kills the other ranks when the first fails. One that has only lost a peer waits this long
/// before it exits, since that peer may have left its job with an error that it has yet to print.
const TIME_FOR_THE_CAUSE: Duration = Duration::from_secs(1);

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// The exit codes other than 0.
#[derive(Clone, Copy, Debug)]
pub enum Code {
    Failed = 1,
    /// Also what clap exits with.
    Usage = 2,
    Mismatch = 3,
}

#[derive(Debug)]
pub struct Failure {
    pub code: u8,
    /// `None` if another process has already said why.
    pub message: Option<String>,
    has_lost_peer: bool,
}

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code: code as u8, message: Some(message.into()), has_lost_peer: false }
    }

    pub fn lost_peer(message: impl Into<String>) -> Self {
        Self { has_lost_peer: true, ..Self::new(Code::Failed, message) }
    }

    pub fn silent(code: u8) -> Self {
        Self { code, message: None, has_lost_peer: false }
    }

    /// Puts `context` before the message.
    pub fn within(self, context: impl std::fmt::Display) -> Self {
        Self { message: self.message.map(|message| format!("{context}: {message}")), ..self }
    }
}

impl From<ucr::Error> for Failure {
    #[cold]
    fn from(error: ucr::Error) -> Self {
        match error.kind() {
            ErrorKind::Config => Self::new(Code::Usage, error.to_string()),
            ErrorKind::Closed | ErrorKind::PeerLost => Self::lost_peer(error.to_string()),
            _ => Self::new(Code::Failed, error.to_string()),
        }
    }
}

/// Writes to standard output. False if nobody reads it any more, which is not a failure.
pub fn print(text: &str) -> Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Failure::new(Code::Failed, format!("cannot write the output: {error}"))),
    }
}

pub fn report(program: &str, outcome: Result<()>) -> ExitCode {
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    if let Some(message) = failure.message {
        // One write, so that the lines of different ranks do not mix. Nobody is left to tell of
        // its failure.
        let _ = io::stderr().write_all(format!("{program}: {message}\n").as_bytes());
    }
    if failure.has_lost_peer {
        thread::sleep(TIME_FOR_THE_CAUSE);
    }
    ExitCode::from(failure.code)
}
