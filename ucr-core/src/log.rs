//! Logging from inside the engine, by `log!(warn, "…")`.

pub(crate) use ucr_transports::log;
