//! The processes above this one. They show which launcher is the innermost, and whether one's
//! variables were dropped on the way.

use std::collections::HashMap;
use std::path::PathBuf;
use std::{fs, iter};

use rustix::process::getppid;

/// Ends the walk even if reused process ids form a circle.
const MAX_DEPTH: usize = 64;
const SHELLS: [&str; 10] =
    ["sh", "ash", "bash", "dash", "ksh", "mksh", "zsh", "csh", "tcsh", "fish"];
/// The options of those shells that are followed by a value.
const SHELL_OPTIONS: [&str; 4] = ["--rcfile", "--init-file", "-o", "-O"];

#[derive(Clone, Debug)]
pub struct Ancestor {
    pid: i32,
    pub name: String,
    has_terminal: bool,
    /// As they were when its program started. `None` if this process may not read them.
    pub variables: Option<HashMap<String, String>>,
}

impl Ancestor {
    pub fn variable(&self, name: &str) -> Option<String> {
        self.variables.as_ref()?.get(name).cloned()
    }

    /// Whether it is a shell that has no script or command, and reads from a terminal.
    pub fn is_interactive_shell(&self) -> bool {
        let has_only_options = |line: String| {
            let words = Vec::from_iter(line.split_terminator('\0'));
            words
                .windows(2)
                .all(|pair| pair[1].starts_with('-') || SHELL_OPTIONS.contains(&pair[0]))
        };
        let is_terminal = |input: PathBuf| {
            ["/dev/pts/", "/dev/tty"].iter().any(|it| input.to_string_lossy().starts_with(it))
        };
        // From inside a container, only the controlling terminal can be seen.
        SHELLS.contains(&self.name.as_str())
            && read_file(self.pid, "cmdline").is_some_and(has_only_options)
            && fs::read_link(format!("/proc/{}/fd/0", self.pid))
                .map_or(self.has_terminal, is_terminal)
    }

    /// The first file that it has mapped whose name is `wanted`, if this process may know.
    pub fn mapped_file(&self, wanted: impl Fn(&str) -> bool) -> Option<PathBuf> {
        let maps = read_file(self.pid, "maps")?;
        let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        paths.find(|path| path.rsplit('/').next().is_some_and(&wanted)).map(PathBuf::from)
    }
}

/// The parent, its parent and so on, as far as `/proc` shows them.
pub fn ancestors() -> Vec<Ancestor> {
    let parent = getppid().and_then(|pid| read(pid.as_raw_nonzero().get()));
    let line = iter::successors(parent, |(_, parent)| read(*parent));
    line.take(MAX_DEPTH).map(|(ancestor, _)| ancestor).collect()
}

/// A process, and the id of its parent.
fn read(pid: i32) -> Option<(Ancestor, i32)> {
    let stat = read_file(pid, "stat")?;
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    let field = |index| rest.split_whitespace().nth(index);
    let (parent, has_terminal) = (field(1)?.parse().ok()?, field(4)? != "0");
    let variables = read_file(pid, "environ").map(|text| {
        let pairs = text.split('\0').filter_map(|entry| entry.split_once('='));
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    });
    Some((Ancestor { pid, name: name.to_owned(), has_terminal, variables }, parent))
}

fn read_file(pid: i32, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}
