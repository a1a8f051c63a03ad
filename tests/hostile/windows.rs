//! The memory, the mappings and the descriptors that a window takes.
