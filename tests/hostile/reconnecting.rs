//! Connecting, closing and connecting again, from both sides.
