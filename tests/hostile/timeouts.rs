//! What counts towards a timeout, and what does not.
