//! Measuring and limiting what a `Buf` or a window costs.

use std::fmt::Debug;
use std::fs;

use rustix::param::page_size;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucr::{Cause, Endpoint, ErrorKind, Lane};

use crate::common::{cause, mappings};

/// Sets a soft limit of this process.
pub fn limit(resource: Resource, value: usize) {
    setrlimit(resource, Rlimit { current: Some(value as u64), ..getrlimit(resource) }).unwrap();
}

pub fn mapping_count() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

/// The bytes that exist of the memfds with this name that this process maps, touched here or not.
pub fn shared_bytes(name: &str) -> usize {
    let pages = |range: std::ops::Range<usize>| {
        let mut exists = vec![0_u8; range.len() / page_size()];
        // SAFETY: the range is mapped, and there is a byte for each of its pages.
        assert_eq!(unsafe { libc::mincore(range.start as _, range.len(), exists.as_mut_ptr()) }, 0);
        exists.iter().filter(|&&page| page & 1 == 1).count()
    };
    mappings(name).into_iter().map(pages).sum::<usize>() * page_size()
}

#[track_caller]
pub fn assert_names<T: Debug>(result: ucr::Result<T>, limit: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::Resource && error.to_string().contains(limit), "{error:?}");
}

/// Checks that so many fallbacks are counted on mm, and that the report has this cause for them.
#[track_caller]
pub fn assert_unmapped(peer: &Endpoint, fallbacks: usize, words: &str) {
    let lanes = peer.lanes();
    assert_eq!(lanes.traffic(Lane::Mm).fallbacks, fallbacks as u64, "{lanes}");
    assert_eq!(cause(peer, Lane::Mm), Cause::NoSharedMemory);
    assert!(lanes.to_string().contains(words), "{lanes}");
}
