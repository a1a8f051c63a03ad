//! Which lanes `UCX_TLS` allows.

use ucr::Lane::{self, Cma, Loopback, Mm, Rc, Tcp, Ud};

use super::grammar::allow_list;

/// UCX's transports, and the lanes that do their work.
const TRANSPORTS: [(&str, &[Lane]); 12] = [
    ("self", &[Loopback]),
    ("posix", &[Mm]),
    ("sysv", &[Mm]),
    ("xpmem", &[Mm]),
    ("cma", &[Cma]),
    ("knem", &[Cma]),
    ("rc_verbs", &[Rc]),
    ("rc_mlx5", &[Rc]),
    ("ud_verbs", &[Ud]),
    ("ud_mlx5", &[Ud]),
    ("dc_mlx5", &[Rc, Ud]),
    ("tcp", &[Tcp]),
];

/// ucr has no dynamic connections. Its other RDMA lanes keep a job that asks for them running.
const SUBSTITUTED: &str = "dc_mlx5";

/// The transports that work as a lane does. `^` must name them all to rule the lane out, so that
/// `^xpmem` or `^rc_mlx5` leaves what it leaves in UCX.
const EQUIVALENTS: [(Lane, &[&str]); 6] = [
    (Loopback, &["self"]),
    (Mm, &["posix", "sysv"]),
    (Cma, &["cma"]),
    (Rc, &["rc_verbs"]),
    (Ud, &["ud_verbs"]),
    (Tcp, &["tcp"]),
];

/// The transports above that a name stands for. After `\` a name is never an alias.
fn expand(name: &str) -> Vec<&str> {
    match name {
        "mm" => vec!["posix", "sysv", "xpmem"],
        "sm" | "shm" => vec!["posix", "sysv", "xpmem", "cma", "knem"],
        "ib" => vec!["rc_verbs", "rc_mlx5", "ud_verbs", "ud_mlx5"],
        "rc" => vec!["rc_verbs", "rc_mlx5"],
        "rc_v" => vec!["rc_verbs"],
        "rc_x" => vec!["rc_mlx5"],
        "ud" => vec!["ud_verbs", "ud_mlx5"],
        "ud_v" => vec!["ud_verbs"],
        "ud_x" => vec!["ud_mlx5"],
        "dc" | "dc_x" => vec!["dc_mlx5"],
        _ => vec![name.strip_prefix('\\').unwrap_or(name)],
    }
}

/// What a list of transports comes to.
pub struct Choice<'a> {
    pub lanes: Vec<Lane>,
    /// Whether the list names what it wants, and not what it leaves out.
    pub is_explicit: bool,
    /// The names that it wants and ucr does not have.
    pub missing: Vec<&'a str>,
}

pub fn choose(list: &str) -> Choice<'_> {
    let (negated, mut names) = allow_list(list).unwrap_or((true, Vec::new()));
    // An auxiliary transport only sets up others, which ucr's lanes do by themselves.
    names.retain(|name| !name.ends_with(":aux"));
    let named: Vec<_> = names.iter().flat_map(|name| expand(name)).collect();
    let allows = |&&(lane, equivalents): &&(Lane, &[&str])| {
        if negated {
            !equivalents.iter().all(|transport| named.contains(transport))
        } else {
            TRANSPORTS.iter().any(|(name, lanes)| named.contains(name) && lanes.contains(&lane))
        }
    };
    let lanes = EQUIVALENTS.iter().filter(allows).map(|&(lane, _)| lane).collect();
    let exists = |name: &&str| *name != SUBSTITUTED && TRANSPORTS.iter().any(|it| it.0 == *name);
    names.retain(|name| !negated && !expand(name).iter().any(exists));
    Choice { lanes, is_explicit: !negated, missing: names }
}
