//! Applications see only `ucr`, whereas the examples of the documentation are run on `ucr-core`.

use std::collections::BTreeSet;

/// The types and traits that a crate's root re-exports.
fn exported(root: &str) -> BTreeSet<&str> {
    let lists = root.split("\npub use ").skip(1).filter_map(|rest| rest.split(';').next());
    let words = lists.flat_map(|list| list.split(|letter: char| !letter.is_alphanumeric()));
    words.filter(|word| word.starts_with(char::is_uppercase)).collect()
}

#[test]
fn ucr_exports_every_type_of_the_core() {
    let core = exported(include_str!("../ucr-core/src/lib.rs"));
    assert!(core.contains("Worker"));
    assert_eq!(exported(include_str!("../src/lib.rs")), core);
}
