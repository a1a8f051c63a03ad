//! The protocols import each other in one order, and know no clock, socket or transport.

use std::fs;
use std::path::{Path, PathBuf};

/// The modules that state the order of their own modules.
const ORDERED: [&[&str]; 3] = [&["proto"], &["proto", "tag"], &["proto", "rma"]];
/// All of `ucr_transports` that is a contract, plain copying, or a hint to the compiler.
const CONTRACTS: [&str; 5] = ["bulk", "copy", "frame", "hint", "lane"];
/// Modules of this crate and of others that read clocks or sockets, and their types.
const FORBIDDEN: [&str; 12] = [
    "engine",
    "wireup",
    "net",
    "libc",
    "rustix",
    "socket2",
    "clock",
    "Instant",
    "SystemTime",
    "Socket",
    "Poller",
    "MmLane",
];

/// A source file: the path of its module, and every path that its code names.
struct Source {
    module: Vec<String>,
    paths: Vec<Vec<String>>,
}

fn directory_of(module: &[impl AsRef<Path>]) -> PathBuf {
    module.iter().fold(Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), |at, it| at.join(it))
}

fn sources(module: &[String]) -> Vec<Source> {
    let directory = directory_of(module);
    let file =
        if directory.is_dir() { directory.join("mod.rs") } else { directory.with_extension("rs") };
    let paths = paths_in(&fs::read_to_string(file).unwrap());
    let mut all = vec![Source { module: module.to_vec(), paths }];
    for child in children(&directory) {
        all.extend(sources(&[module, &[child]].concat()));
    }
    all
}

fn children(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    let stems = entries.map(|it| it.unwrap().path().file_stem().unwrap().to_str().unwrap().into());
    stems.filter(|stem| stem != "mod" && stem != "tests").collect()
}

/// Every path outside comments and strings, with the groups of a `use` spelt out.
fn paths_in(text: &str) -> Vec<Vec<String>> {
    let code: Vec<_> = text.lines().map(|line| line.split("//").next().unwrap()).collect();
    let code: Vec<_> = code.join("\n").split('"').step_by(2).map(String::from).collect();
    let (mut paths, mut path, mut groups) = (Vec::new(), Vec::new(), vec![Vec::new()]);
    let (code, mut continues) = (code.join(";").replace("::", "§"), false);
    let is_word = |it: char| it.is_alphanumeric() || it == '_';
    for piece in code.split_inclusive(|it| !is_word(it)) {
        let word = piece.trim_end_matches(|it| !is_word(it));
        if !word.is_empty() {
            if !std::mem::take(&mut continues) {
                path = groups.last().unwrap().clone();
            }
            path.push(word.to_string());
        }
        match &piece[word.len()..] {
            "§" => continues = true,
            mark => {
                let opens_group = std::mem::take(&mut continues) && mark == "{";
                paths.extend((!word.is_empty()).then(|| path.clone()));
                match mark {
                    "{" => groups.push(if opens_group { path.clone() } else { Vec::new() }),
                    "}" if groups.len() > 1 => _ = groups.pop(),
                    _ => {}
                }
            }
        }
    }
    paths
}

/// A path from the crate's root, if it starts there or at a parent module.
fn resolve(module: &[String], path: &[String]) -> Option<Vec<String>> {
    match path.iter().take_while(|part| *part == "super").count() {
        0 => (path[0] == "crate").then(|| path[1..].to_vec()),
        ups => Some([&module[..module.len().saturating_sub(ups)], &path[ups..]].concat()),
    }
}

/// The modules that the opening comment of `mod.rs` lists.
fn stated_order(parent: &[&str]) -> Vec<String> {
    let text = fs::read_to_string(directory_of(parent).join("mod.rs")).unwrap();
    let (_, list) = text.split_once("listed before it:").unwrap();
    list.split("\n\n").next().unwrap().split('`').skip(1).step_by(2).map(String::from).collect()
}

/// One order of all modules leaves no room for a circle.
#[test]
fn modules_import_only_those_listed_before_them() {
    for parent in ORDERED {
        let (order, mut imports) = (stated_order(parent), 0);
        let rank = |name: &String| {
            let rank = order.iter().position(|listed| listed == name);
            rank.unwrap_or_else(|| panic!("{parent:?} does not list {name}"))
        };
        let parent: Vec<_> = parent.iter().map(ToString::to_string).collect();
        for child in children(&directory_of(&parent)) {
            let own_rank = rank(&child);
            for Source { module, paths } in sources(&[&parent[..], &[child]].concat()) {
                for path in paths.iter().filter_map(|path| resolve(&module, path)) {
                    if let Some([sibling, ..]) = path.strip_prefix(&parent[..]) {
                        assert!(rank(sibling) <= own_rank, "{module:?} imports {path:?}");
                        imports += 1;
                    }
                }
            }
        }
        assert!(imports >= order.len(), "the imports of {parent:?} were not recognized");
    }
}

#[test]
fn no_protocol_names_a_clock_a_socket_or_a_transport() {
    let mut contracts = 0;
    for Source { module, paths } in sources(&["proto".into()]) {
        for path in paths {
            let is_allowed = match &path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
                // Valgrind's client requests are no system calls.
                ["ucr_transports", "sys", "memcheck", ..] => true,
                ["ucr_transports", name, ..] => {
                    contracts += 1;
                    CONTRACTS.contains(name)
                }
                [.., "Lane" | "AnyLane", variant] => !variant.starts_with(char::is_uppercase),
                _ => true,
            };
            let is_forbidden = path.iter().any(|part| FORBIDDEN.contains(&part.as_str()));
            assert!(is_allowed && !is_forbidden, "{module:?} names {path:?}");
        }
    }
    assert!(contracts > 0, "no import was recognized");
}
