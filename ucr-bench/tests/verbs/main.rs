//! The two binaries on a real kernel RDMA stack. `.ci/verbs` runs these in `tools/rdma-vm`.
//!
//! They change the devices and links of the machine, so they run one at a time, and only there.

mod check;
mod environments;
mod failures;
mod guest;
mod traffic;
