//! What `ucr-bench` and `ucr-info` share. Not part of the compatibility promise.
