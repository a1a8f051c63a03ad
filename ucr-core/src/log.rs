//! Logging from inside the engine.

/// Logs through `tracing` at a level such as `warn`.
///
/// A subscriber is the application's code. Its panic must not unwind through the engine, which may
/// be in the middle of making sure that nothing writes to a buffer any more.
macro_rules! log {
    ($level:ident, $($message:tt)*) => {
        drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| tracing::$level!($($message)*))))
    };
}

pub(crate) use log;
