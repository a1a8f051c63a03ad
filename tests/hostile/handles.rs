//! Shared handles, whatever their progress thread is doing.
