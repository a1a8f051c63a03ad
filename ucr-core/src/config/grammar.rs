//! The values that settings take, written as in UCX. Input is already trimmed.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use ucr_transports::sys::interfaces::device_of;

use crate::lane::{Lane, LaneSet};

/// Leaves room in an address for the host's own IP addresses.
const MOST_ADVERTISED: usize = 8;

/// A value, or what is wrong with its text.
pub type Parsed<T> = Result<T, String>;

/// The network interfaces and RDMA ports that `UCR_NET_DEVICES` allows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceFilter {
    negated: bool,
    names: Vec<String>,
    /// The names that have not been held against the host's yet.
    pub(super) unchecked: Vec<String>,
}

impl DeviceFilter {
    pub(crate) fn is_all(&self) -> bool {
        self.negated && self.names.is_empty()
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
        self.names.iter().any(|listed| listed.eq_ignore_ascii_case(name))
    }
}

/// A size for the peers that share memory with this worker, and one for the others. `None` is `auto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thresholds {
    pub intra: Option<usize>,
    pub inter: Option<usize>,
}

/// The candidate that `typed` most likely stands for, if any is close.
pub fn nearest<'a>(typed: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let distance = |candidate: &str| match strsim::damerau_levenshtein(typed, candidate) {
        edits if edits <= candidate.len().div_ceil(3) => Some(edits),
        edits if typed.len() > 3 && candidate.contains(typed) => Some(edits),
        _ => None,
    };
    let close = candidates.filter_map(|candidate| Some((distance(candidate)?, candidate)));
    close.min().map(|(_, candidate)| candidate)
}

fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

/// Whether a comma list is negated, and its items in lower case.
fn list(text: &str) -> Parsed<(bool, Vec<String>)> {
    let rest = text.strip_prefix('^');
    let items: Vec<_> = items(rest.unwrap_or(text)).map(str::to_lowercase).collect();
    if items.is_empty() {
        Err("the list is empty".into())
    } else if items.iter().any(|item| item.contains('^')) {
        Err("^ may only stand first, where it negates the whole list".into())
    } else {
        Ok((rest.is_some(), items))
    }
}

pub fn lanes(text: &str) -> Parsed<LaneSet> {
    let (negated, items) = list(text)?;
    let mut named = Vec::new();
    for item in items {
        match item.as_str() {
            "all" => named.extend(Lane::ALL),
            "sm" | "shm" => named.extend([Lane::Mm, Lane::Cma]),
            "ib" => named.extend([Lane::Rc, Lane::Ud]),
            name => named.push(name.parse().map_err(|_| format!("{name:?} is not a lane"))?),
        }
    }
    match Lane::ALL.into_iter().filter(|lane| named.contains(lane) != negated).collect() {
        LaneSet(0) => Err("it leaves no lane".into()),
        set => Ok(set),
    }
}

pub fn devices(text: &str) -> Parsed<DeviceFilter> {
    let (negated, names) = list(text)?;
    if names.iter().any(|name| name == "all") {
        return Ok(DeviceFilter { negated: !negated, names: Vec::new(), unchecked: Vec::new() });
    }
    Ok(DeviceFilter { negated, unchecked: names.clone(), names })
}

/// IP addresses, with the port 0 where none is given.
pub fn advertised(text: &str) -> Parsed<Vec<SocketAddr>> {
    let parse = |item: &str| {
        let bare = item.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(item);
        let address =
            bare.parse().map(|ip: IpAddr| SocketAddr::new(ip, 0)).or_else(|_| item.parse());
        match address {
            Ok(it) if it.ip().is_unspecified() || it.ip().is_multicast() => {
                Err(format!("no peer can dial {item}"))
            }
            Ok(it) => Ok(SocketAddr::new(it.ip().to_canonical(), it.port())),
            Err(_) => Err(format!("{item:?} is not an IP address, with or without a port")),
        }
    };
    match items(text).map(parse).collect::<Parsed<Vec<_>>>()? {
        all if all.len() > MOST_ADVERTISED => Err("the list is too long".into()),
        all => Ok(all),
    }
}

pub fn ports(text: &str) -> Parsed<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (number(first.trim())?, number(last.trim())?) {
        (first, last) if first > last => Err("the range runs backwards".into()),
        (0, 1..) => Err("a range starts at port 1 or above".into()),
        (first, last) => Ok(first..=last),
    }
}

/// A whole number, in decimal or after `0x`.
pub fn number<T: TryFrom<u128>>(text: &str) -> Parsed<T> {
    let lower = text.to_ascii_lowercase();
    let (digits, radix) = lower.strip_prefix("0x").map_or((&*lower, 10), |hex| (hex, 16));
    let wide = u128::from_str_radix(digits, radix)
        .map_err(|_| format!("{text:?} is not a whole number from 0"))?;
    T::try_from(wide).map_err(|_| format!("{text} is too large"))
}

pub fn within(range: RangeInclusive<u8>) -> impl Fn(&str) -> Parsed<u8> {
    move |text| match number(text)? {
        value if range.contains(&value) => Ok(value),
        _ => Err("it is out of range".into()),
    }
}

/// A number and its unit in lower case; infinity has no unit.
fn quantity(text: &str) -> Parsed<(f64, String)> {
    let lower = text.to_ascii_lowercase();
    if matches!(&*lower, "inf" | "infinity") {
        return Ok((f64::INFINITY, String::new()));
    }
    let end = lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len());
    let amount = lower[..end].parse().map_err(|_| "it does not start with a number from 0")?;
    Ok((amount, lower[end..].trim_start().to_owned()))
}

/// Units are powers of 1024, as in UCX; `inf` is `usize::MAX`.
pub fn size(text: &str) -> Parsed<usize> {
    let (amount, unit) = quantity(text)?;
    let power = match &*unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        "t" | "tb" | "tib" => 4,
        _ => return Err(format!("{unit:?} is not a unit of size")),
    };
    match amount * 1024f64.powi(power) {
        f64::INFINITY => Ok(usize::MAX),
        bytes if bytes >= usize::MAX as f64 => Err("it is too large".into()),
        bytes if bytes.fract() != 0.0 => Err("it is not a whole number".into()),
        bytes => Ok(bytes as usize),
    }
}

/// A size without a key stands for whichever of `intra:` and `inter:` is left out.
pub fn thresholds(text: &str) -> Parsed<Thresholds> {
    let (mut both, mut intra, mut inter) = (None, None, None);
    for item in text.to_ascii_lowercase().split(',') {
        let (key, value) = item.split_once(':').unwrap_or(("", item));
        let place = match key.trim() {
            "" => &mut both,
            "intra" => &mut intra,
            "inter" => &mut inter,
            key => return Err(format!("{key:?} is neither intra nor inter")),
        };
        if place.replace(auto(size)(value.trim())?).is_some() {
            return Err("it has two sizes for the same peers".into());
        }
    }
    Ok(Thresholds { intra: intra.or(both).flatten(), inter: inter.or(both).flatten() })
}

/// A bare number is seconds; `inf` is `Duration::MAX`.
pub fn time(text: &str) -> Parsed<Duration> {
    let (amount, unit) = quantity(text)?;
    let seconds = match &*unit {
        "ns" => 1e-9,
        "us" => 1e-6,
        "ms" => 1e-3,
        "" | "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return Err(format!("{unit:?} is not a unit of time")),
    };
    if amount.is_infinite() {
        return Ok(Duration::MAX);
    }
    Duration::try_from_secs_f64(amount * seconds).map_err(|_| "it is too long".into())
}

pub fn switch(text: &str) -> Parsed<bool> {
    match &*text.to_ascii_lowercase() {
        "y" | "yes" | "on" | "true" | "1" => Ok(true),
        "n" | "no" | "off" | "false" | "0" => Ok(false),
        _ => Err("it is neither yes nor no".into()),
    }
}

pub fn log_level(text: &str) -> Parsed<&'static str> {
    let levels = ["off", "error", "warn", "info", "debug", "trace"];
    let level = levels.into_iter().find(|level| level.eq_ignore_ascii_case(text));
    level.ok_or_else(|| "there is no such level".into())
}

pub fn text<T: From<String>>(text: &str) -> Parsed<Option<T>> {
    optional(|text| Ok(text.to_owned().into()))(text)
}

pub fn optional<T>(parse: impl Fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<Option<T>> {
    move |text| (!text.is_empty()).then(|| parse(text)).transpose()
}

pub fn auto<T>(parse: impl Fn(&str) -> Parsed<T>) -> impl Fn(&str) -> Parsed<Option<T>> {
    move |text| (!text.eq_ignore_ascii_case("auto")).then(|| parse(text)).transpose()
}

pub fn at_least(least: usize, parse: fn(&str) -> Parsed<usize>) -> impl Fn(&str) -> Parsed<usize> {
    move |text| match parse(text)? {
        value if value < least => Err("it is too small".into()),
        value => Ok(value),
    }
}
