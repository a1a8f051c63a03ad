//! How the programs end: a message on standard error and an exit code.

use std::io::{self, Write};
use std::process::ExitCode;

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
}

impl Failure {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code: code as u8, message: Some(message.into()) }
    }

    pub fn silent(code: u8) -> Self {
        Self { code, message: None }
    }

    /// Puts `context` before the message.
    pub fn within(self, context: impl std::fmt::Display) -> Self {
        Self { message: self.message.map(|message| format!("{context}: {message}")), ..self }
    }
}

impl From<ucr::Error> for Failure {
    #[cold]
    fn from(error: ucr::Error) -> Self {
        let code = if error.kind() == ucr::ErrorKind::Config { Code::Usage } else { Code::Failed };
        Self::new(code, error.to_string())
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
    ExitCode::from(failure.code)
}
