//! The values that settings take, written as in UCX. Input is already trimmed.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

/// Leaves room in an address for the host's own IP addresses.
const MOST_ADVERTISED: usize = 8;

/// The first wait of an RDMA device for an acknowledgement, which each further exponent doubles.
const RETRY_UNIT: Duration = Duration::from_nanos(4096);

/// A value, or what is wrong with its text.
pub type Parsed<T> = Result<T, String>;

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
pub fn list(text: &str) -> Parsed<(bool, Vec<String>)> {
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
    if matches!(&*lower, "inf" | "infinity" | "unlimited") {
        return Ok((f64::INFINITY, String::new()));
    }
    let digits = lower.trim_end_matches(char::is_alphabetic);
    let amount = digits.trim_end().parse().ok().filter(|amount| *amount >= 0.0);
    let amount = amount.ok_or("it is not a number from 0, with or without a unit")?;
    Ok((amount, lower[digits.len()..].to_owned()))
}

/// Units are powers of 1024, as in UCX; `inf` is `usize::MAX`.
pub fn size(text: &str) -> Parsed<usize> {
    // UCX scans a signed number, so scripts write -1 for no limit.
    let (amount, unit) = quantity(if text == "-1" { "inf" } else { text })?;
    let power = match &*unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        "t" | "tb" | "tib" => 4,
        "p" | "pb" | "pib" => 5,
        "e" | "eb" | "eib" => 6,
        _ => return Err(format!("{unit:?} is not a unit of size")),
    };
    match amount * 1024f64.powi(power) {
        f64::INFINITY => Ok(usize::MAX),
        bytes if bytes > usize::MAX as f64 => Err("it is too large".into()),
        bytes if bytes.fract() != 0.0 => Err("it is not a whole number".into()),
        bytes => Ok(bytes as usize),
    }
}

/// A size for which a switch that is off means 0.
pub fn size_or_off(text: &str) -> Parsed<usize> {
    if is_off(text) { Ok(0) } else { size(text) }
}

/// UCX takes any number of rails, so one outside of what a message can use is brought within it.
pub fn rails(text: &str) -> Parsed<u8> {
    size(text).map(|count| count.clamp(1, 8) as u8)
}

/// A size without a key stands for whichever of `intra:` and `inter:` is left out. As in UCX, the
/// last size for a key holds.
pub fn thresholds(text: &str) -> Parsed<Thresholds> {
    let (mut both, mut intra, mut inter) = (None, None, None);
    for item in text.to_ascii_lowercase().split(',').filter(|item| !item.trim().is_empty()) {
        let (key, value) = item.split_once(':').unwrap_or(("", item));
        let place = match key.trim() {
            "" => &mut both,
            "intra" => &mut intra,
            "inter" => &mut inter,
            key => return Err(format!("{key:?} is neither intra nor inter")),
        };
        // Two sizes without keys are more likely one number, such as 64,000.
        if place.replace(auto(size)(value.trim())?).is_some() && key.trim().is_empty() {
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
        "us" | "µs" => 1e-6,
        "ms" => 1e-3,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3600.0,
        _ => return Err(format!("{unit:?} is not a unit of time")),
    };
    if amount.is_infinite() {
        return Ok(Duration::MAX);
    }
    Duration::try_from_secs_f64(amount * seconds).map_err(|_| "it is too long".into())
}

/// A time limit that 0 turns off, as a switch does. That is `Duration::MAX`.
pub fn time_or_off(text: &str) -> Parsed<Duration> {
    let time = if is_off(text) { Duration::ZERO } else { time(text)? };
    Ok(if time.is_zero() { Duration::MAX } else { time })
}

/// An exponent, or a time with its unit, which stands for the nearest that a device can wait.
pub fn retry_exponent(text: &str) -> Parsed<u8> {
    if number::<u128>(text).is_ok() || !text.ends_with(char::is_alphabetic) {
        return within(1..=31)(text);
    }
    Ok(time(text)?.div_duration_f64(RETRY_UNIT).log2().round().clamp(1.0, 31.0) as u8)
}

fn is_off(text: &str) -> bool {
    switch(text) == Ok(false) || ["none", "never"].iter().any(|it| it.eq_ignore_ascii_case(text))
}

/// Whether a switch asks for something only where that is possible.
pub fn is_try(text: &str) -> bool {
    ["try", "maybe"].iter().any(|it| it.eq_ignore_ascii_case(text))
}

pub fn switch_or_try(text: &str) -> Parsed<bool> {
    if is_try(text) { Ok(true) } else { switch(text) }
}

pub fn switch(text: &str) -> Parsed<bool> {
    match &*text.to_ascii_lowercase() {
        "y" | "yes" | "on" | "true" | "1" => Ok(true),
        "n" | "no" | "off" | "false" | "0" => Ok(false),
        _ => Err("it is neither yes nor no".into()),
    }
}

/// UCX has more levels than `tracing`, and ucr has no fatal events.
pub fn log_level(text: &str) -> Parsed<LevelFilter> {
    match &*text.to_ascii_lowercase() {
        "off" | "none" | "fatal" => Ok(LevelFilter::OFF),
        "error" => Ok(LevelFilter::ERROR),
        "warn" | "warning" | "diag" => Ok(LevelFilter::WARN),
        "info" => Ok(LevelFilter::INFO),
        "debug" => Ok(LevelFilter::DEBUG),
        "trace" | "req" | "data" | "async" | "func" | "poll" => Ok(LevelFilter::TRACE),
        _ => Err("there is no such level".into()),
    }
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
