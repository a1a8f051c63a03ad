//! One-sided operations. Each module imports only those listed before it:
//!
//! `access`, `windows`, `admission`, `target`, `opened`, `grants`, `origin`.

pub mod access;

pub mod windows;

pub(super) mod admission;

pub(super) mod target;

pub mod opened;

mod grants;

pub(super) mod origin;
