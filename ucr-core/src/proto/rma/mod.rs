//! One-sided operations. Each module imports only those listed before it:
//!
//! `access`, `windows`, `target`, `opened`, `origin`.

pub mod access;

pub mod windows;

pub(super) mod target;

pub mod opened;

pub(super) mod origin;
