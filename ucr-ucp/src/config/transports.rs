//! Which lanes `UCX_TLS` allows.

use ucr::{Config, Lane};

use super::grammar::allow_list;

/// After `\` a name is never an alias, and UCX has these only as aliases. The engine has them as lanes.
const NO_TRANSPORTS: [&str; 3] = ["\\mm", "\\rc", "\\ud"];

/// The lanes that the engine makes of a list. It refuses one that leaves none.
fn lanes_of(list: &str) -> Vec<Lane> {
    Config::default().set("TLS", list).map(|config| config.lanes()).unwrap_or_default()
}

/// What a list of transports comes to.
pub struct Choice<'a> {
    pub lanes: Vec<Lane>,
    /// Whether the list names what it wants, and not what it leaves out.
    pub is_explicit: bool,
    /// The names that it wants and ucr does not have.
    pub missing: Vec<&'a str>,
}

/// Like UCX, and unlike the engine, this goes on without the names that it does not know.
pub fn choose(list: &str) -> Choice<'_> {
    let (negated, mut names) = allow_list(list).unwrap_or((true, Vec::new()));
    // An auxiliary transport only sets up others, which ucr's lanes do by themselves.
    names.retain(|name| !name.ends_with(":aux"));
    let has_lane = |name: &&str| {
        !name.contains('^') && !NO_TRANSPORTS.contains(name) && !lanes_of(name).is_empty()
    };
    let usable = Vec::from_iter(names.iter().copied().filter(has_lane)).join(",");
    let lanes = match (negated, usable.is_empty()) {
        (true, true) => lanes_of("all"),
        (true, false) => lanes_of(&format!("^{usable}")),
        (false, true) => Vec::new(),
        (false, false) => lanes_of(&usable),
    };
    // The engine has no dynamic connections, and gives its other RDMA lanes in their place.
    let is_substituted = |name: &str| name.trim_start_matches('\\').starts_with("dc");
    names.retain(|name| !negated && (!has_lane(name) || is_substituted(name)));
    Choice { lanes, is_explicit: !negated, missing: names }
}
