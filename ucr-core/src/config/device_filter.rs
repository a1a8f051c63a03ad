//! The list of devices in `UCR_NET_DEVICES`, with its ranges and wildcards.

use std::ffi::CString;

use ucr_transports::sys::interfaces::device_of;

use super::grammar::{self, Parsed};

/// Far more than a host has, and few enough that a mistyped range cannot exhaust memory.
const MOST_IN_RANGE: u64 = 4096;

/// The network interfaces and RDMA ports that `UCR_NET_DEVICES` allows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceFilter {
    negated: bool,
    patterns: Vec<String>,
    /// The patterns that have not been held against the host's names yet.
    pub(super) unchecked: Vec<String>,
}

impl DeviceFilter {
    pub(super) fn parse(text: &str) -> Parsed<Self> {
        let (negated, items) = grammar::list(text)?;
        if items.iter().any(|item| item == "all") {
            return Ok(Self { negated: !negated, patterns: Vec::new(), unchecked: Vec::new() });
        }
        let ranges = items.iter().map(|item| write_out(item)).collect::<Parsed<Vec<_>>>()?;
        Ok(Self { negated, patterns: ranges.concat(), unchecked: ranges.concat() })
    }

    pub(crate) fn is_all(&self) -> bool {
        self.negated && self.patterns.is_empty()
    }

    /// A device's name stands for its aliases too.
    pub(crate) fn allows(&self, interface: &str) -> bool {
        (self.names_it(interface) || self.names_it(device_of(interface))) != self.negated
    }

    /// A device that is named without a port stands for all of its ports.
    pub(crate) fn allows_port(&self, device: &str, port: u8) -> bool {
        (self.names_it(device) || self.names_it(&format!("{device}:{port}"))) != self.negated
    }

    /// Whether the port is named as one to use, rather than merely not left out.
    pub(crate) fn asks_for_port(&self, device: &str, port: u8) -> bool {
        !self.negated && self.allows_port(device, port)
    }

    fn names_it(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| matches(pattern, name))
    }
}

/// Whether a name matches a pattern of the shell, in any letter case.
pub(super) fn matches(pattern: &str, name: &str) -> bool {
    let (Ok(pattern), Ok(name)) = (CString::new(pattern), CString::new(name)) else { return false };
    // SAFETY: both are strings with their terminators, which the call only reads.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), libc::FNM_CASEFOLD) == 0 }
}

/// The names that a range of numbers such as `mlx5_[8-11]:1` stands for, or else the item itself.
fn write_out(item: &str) -> Parsed<Vec<String>> {
    let range = || {
        let (before, rest) = item.split_once('[')?;
        let (range, after) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        Some((before, first.parse::<u64>().ok()?, last.parse::<u64>().ok()?, after))
    };
    match range() {
        None => Ok(vec![item.to_owned()]),
        Some((_, first, last, _)) if first > last => {
            Err(format!("the range in {item} runs backwards"))
        }
        Some((_, first, last, _)) if last - first >= MOST_IN_RANGE => {
            Err(format!("the range in {item} is too long"))
        }
        Some((before, first, last, after)) => {
            Ok((first..=last).map(|index| format!("{before}{index}{after}")).collect())
        }
    }
}
