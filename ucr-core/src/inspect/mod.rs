//! What the workers of a live process are doing.
