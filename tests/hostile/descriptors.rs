//! Running short of descriptors and ports, and strangers who would use them up.
