//! The values that UCX's settings take. Each reader gives all spellings of a value the same text,
//! which is one that the engine accepts.

use ucr::Config;

/// A value, or what is wrong with its text.
pub type Parsed<T> = Result<T, String>;

pub type Reader = fn(&str) -> Parsed<String>;

/// What the engine makes of a value of its setting `name`.
pub fn as_engine(name: &str, text: &str) -> Parsed<Config> {
    Config::default().set(name, text).map_err(|error| error.to_string())
}

/// Any text. The spellings of yes and no are those of a switch.
pub fn word(text: &str) -> Parsed<String> {
    Ok(switch(text).unwrap_or_else(|_| text.to_ascii_lowercase()))
}

pub fn switch(text: &str) -> Parsed<String> {
    match &*text.to_ascii_lowercase() {
        "y" | "yes" | "on" | "1" => Ok("y".into()),
        "n" | "no" | "off" | "0" => Ok("n".into()),
        _ => Err("it is neither y nor n".into()),
    }
}

pub fn switch_or_try(text: &str) -> Parsed<String> {
    match &*text.to_ascii_lowercase() {
        "try" | "maybe" | "auto" => Ok("try".into()),
        _ => switch(text).map_err(|_| "it is none of y, n and try".into()),
    }
}

fn keyword(text: &str) -> Option<String> {
    ["auto", "inf"].into_iter().find(|it| it.eq_ignore_ascii_case(text)).map(Into::into)
}

/// A number of bytes, `inf` or `auto`. Units are powers of 1,024.
pub fn size(text: &str) -> Parsed<String> {
    // UCX scans a signed number, so scripts write -1 for no limit.
    if let Some(keyword) = keyword(if text == "-1" { "inf" } else { text }) {
        return Ok(keyword);
    }
    let lower = text.to_ascii_lowercase();
    let digits = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let mut units = ["", "k", "m", "g", "t", "p", "e"].iter();
    let unit = lower[digits.len()..].trim_end_matches("ib").trim_end_matches('b');
    let bytes = digits.parse::<u64>().ok().zip(units.position(|it| *it == unit));
    match bytes.map(|(count, power)| count.checked_mul(1 << (10 * power))) {
        Some(Some(bytes)) if i64::try_from(bytes).is_ok() => Ok(bytes.to_string()),
        Some(_) => Ok("inf".into()),
        None => Err("it is not a size such as 8192, 64k or 1M, nor inf or auto".into()),
    }
}

/// What `size` has read, unless that is `auto`.
pub fn bytes(size: &str) -> Option<usize> {
    if size == "inf" { Some(usize::MAX) } else { size.parse().ok() }
}

/// A whole number, `inf` or `auto`.
pub fn count(text: &str) -> Parsed<String> {
    let number = || text.parse::<u64>().ok().map(|number| number.to_string());
    keyword(text).or_else(number).ok_or("it is not a whole number, nor inf or auto".into())
}

/// A time, `inf` or `auto`. A bare number is seconds.
pub fn time(text: &str) -> Parsed<String> {
    let units = [("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("", 1.0)];
    let seconds = || {
        let (amount, unit) = units.iter().find_map(|it| Some((text.strip_suffix(it.0)?, it.1)))?;
        let seconds = amount.parse::<f64>().ok()? * unit;
        (seconds.is_finite() && seconds >= 0.0).then(|| format!("{seconds:.9}s"))
    };
    keyword(text).or_else(seconds).ok_or("it is not a time such as 500ms, 30s or 5m".into())
}

/// The sizes for peers on this host and on others, as `INTRA,INTER`.
pub fn thresholds(text: &str) -> Parsed<String> {
    // Of several sizes without a key UCX takes the last, where the engine would refuse them.
    let (keyed, bare): (Vec<_>, Vec<_>) = text.split(',').partition(|item| item.contains(':'));
    let items = Vec::from_iter(keyed.into_iter().chain(bare.last().copied()));
    let show = |size| match size {
        None => "auto".into(),
        Some(usize::MAX) => "inf".into(),
        Some(bytes) => bytes.to_string(),
    };
    Ok(as_engine("RNDV_THRESH", &items.join(","))?.rendezvous_thresholds().map(show).join(","))
}

/// Whether a list names what is left out, and its items. `None` stands for everything.
pub fn allow_list(text: &str) -> Option<(bool, Vec<&str>)> {
    let rest = text.strip_prefix('^');
    let items = rest.unwrap_or(text).split(',').map(str::trim).filter(|item| !item.is_empty());
    let items: Vec<_> = items.collect();
    // UCX takes `^all` for everything too.
    (!items.is_empty() && !items.contains(&"all")).then_some((rest.is_some(), items))
}

/// A list of devices. The engine writes out ranges such as `mlx5_[0-3]:1`.
pub fn devices(text: &str) -> Parsed<String> {
    let Some((negated, names)) = allow_list(text) else { return Ok("all".into()) };
    let list = format!("{}{}", if negated { "^" } else { "" }, names.join(","));
    as_engine("NET_DEVICES", &list).map(|_| list)
}
