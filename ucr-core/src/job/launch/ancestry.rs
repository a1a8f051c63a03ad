//! The processes above this one. They show which launcher is the innermost, and whether one's
//! variables were dropped on the way.

use std::collections::HashMap;
use std::{fs, iter};

use rustix::process::getppid;

/// Ends the walk even if reused process ids form a circle.
const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug)]
pub struct Ancestor {
    pub name: String,
    /// As they were when its program started. `None` if this process may not read them.
    pub variables: Option<HashMap<String, String>>,
}

/// The parent, its parent and so on, as far as `/proc` shows them.
pub fn ancestors() -> Vec<Ancestor> {
    let parent = getppid().and_then(|pid| read(pid.as_raw_nonzero().get()));
    let line = iter::successors(parent, |(_, parent)| read(*parent));
    line.take(MAX_DEPTH).map(|(ancestor, _)| ancestor).collect()
}

/// A process, and the id of its parent.
fn read(pid: i32) -> Option<(Ancestor, i32)> {
    let read = |file| {
        Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
    };
    let stat = read("stat")?;
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    let parent = rest.split_whitespace().nth(1)?.parse().ok()?;
    let variables = read("environ").map(|text| {
        let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    });
    Some((Ancestor { name: name.to_owned(), variables }, parent))
}
