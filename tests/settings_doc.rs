//! The manual agrees with the settings that the code declares.

use std::fs;
use std::path::Path;

use ucr::{Config, Setting};

const HEADER: &str = "| Variable | Default | Effect | Accepts |\n|---|---|---|---|\n";

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn the_table_in_the_manual_is_the_declared_one() {
    let row = |Setting { name, default, help, accepts, .. }| {
        let default = if default.is_empty() { "none".to_owned() } else { format!("`{default}`") };
        format!("| `{name}` | {default} | {help} | {accepts} |\n")
    };
    let declared: String = Config::default().settings().into_iter().map(row).collect();
    let path = root().join("docs/settings.md");
    let page = fs::read_to_string(&path).unwrap();
    let (prose, documented) = page.split_once(HEADER).unwrap();
    if std::env::var_os("UCR_TEST_BLESS").is_some() {
        fs::write(path, format!("{prose}{HEADER}{declared}")).unwrap();
    }
    assert_eq!(documented, declared, "run this test with UCR_TEST_BLESS=1 to rewrite the table");
}

#[test]
fn every_variable_that_the_manual_mentions_exists() {
    let pages = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let mut mentions = 0;
    for path in pages.chain([root().join("README.md")]) {
        let page = fs::read_to_string(&path).unwrap();
        for word in page.split(|c: char| !c.is_ascii_alphanumeric() && c != '_') {
            let of_tools = word == "UCR_PEERS" || word.starts_with("UCR_TEST_");
            if word.starts_with("UCR_") && !word.ends_with('_') && !of_tools {
                let known = Config::default().set(word, "");
                assert!(known.is_ok(), "{}: {}", path.display(), known.unwrap_err());
                mentions += 1;
            }
        }
    }
    assert!(mentions >= Config::default().settings().len());
}
