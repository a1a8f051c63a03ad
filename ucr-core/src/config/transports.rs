//! Which lanes a list of transports allows, by ucr's names or by UCX's.

use super::grammar::{self, Parsed};
use crate::lane::Lane::{self, Cma, Loopback, Mm, Rc, Tcp, Ud};
use crate::lane::LaneSet;

/// The transports of UCX that work as each lane does. `^` rules a lane out only by naming them all,
/// so that `^xpmem` or `^rc_mlx5` leaves what it leaves in UCX.
const EQUIVALENTS: [(Lane, &[&str]); 6] = [
    (Loopback, &["self"]),
    (Mm, &["posix", "sysv"]),
    (Cma, &["cma"]),
    (Rc, &["rc_verbs"]),
    (Ud, &["ud_verbs"]),
    (Tcp, &["tcp"]),
];

/// The transports that do a lane's work with a special module or driver.
const VARIANTS: [(Lane, &str); 4] =
    [(Mm, "xpmem"), (Cma, "knem"), (Rc, "rc_mlx5"), (Ud, "ud_mlx5")];

/// ucr has no dynamic connections. Its other RDMA lanes keep a job that asks for them running.
const DYNAMIC: &str = "dc_mlx5";

/// UCX's names for what no lane does. Any other name is taken for a slip of the finger.
const FOREIGN: &str = "cuda cuda_copy cuda_ipc gdr_copy rocm rocm_copy rocm_ipc rocm_gdr ze ze_copy \
    ze_ipc ze_gdr gaudi gaudi_gdr gga gga_mlx5 rc_gda srd ugni ugni_smsg ugni_udt ugni_rdma \
    rdmacm sockcm";

/// What a list of transports comes to.
pub struct Choice {
    pub lanes: LaneSet,
    /// Whether the list has names that only UCX uses.
    pub is_translated: bool,
    /// How the lanes differ from what the list asks for.
    pub remarks: Vec<String>,
}

/// The transports that a name stands for.
fn expand(name: &str) -> Vec<&str> {
    match name {
        "all" => EQUIVALENTS.iter().flat_map(|it| it.1).copied().collect(),
        "mm" => vec!["posix", "sysv"],
        "sm" | "shm" => vec!["posix", "sysv", "cma"],
        "ib" => vec!["rc_verbs", "ud_verbs"],
        "rc" | "rc_v" => vec!["rc_verbs"],
        "rc_x" => vec!["rc_mlx5"],
        "ud" | "ud_v" => vec!["ud_verbs"],
        "ud_x" => vec!["ud_mlx5"],
        "dc" | "dc_x" => vec![DYNAMIC],
        // UCX writes `\` before a name that is not to be taken for an alias.
        "\\mm" | "\\rc" | "\\ud" => expand(&name[1..]),
        _ => vec![name.strip_prefix('\\').unwrap_or(name)],
    }
}

fn lane_of(transport: &str) -> Option<Lane> {
    let equivalent = EQUIVALENTS.iter().find(|it| it.1.contains(&transport)).map(|it| it.0);
    equivalent.or(VARIANTS.iter().find(|it| it.1 == transport).map(|it| it.0))
}

pub fn choose(text: &str) -> Parsed<Choice> {
    let (negated, items) = grammar::list(text)?;
    let is_own = |name: &String| {
        ["all", "sm", "shm", "ib"].contains(&&**name) || name.parse::<Lane>().is_ok()
    };
    let is_known = |it: &&str| {
        lane_of(it).is_some() || *it == DYNAMIC || FOREIGN.split(' ').any(|name| name == *it)
    };
    let mut named = Vec::new();
    for item in &items {
        let main = item.strip_suffix(":aux");
        let transports = expand(main.unwrap_or(item));
        if !transports.iter().all(is_known) {
            return Err(format!("{item:?} is not a lane"));
        }
        // An auxiliary transport only sets up others, which ucr's lanes do by themselves.
        if main.is_none() {
            named.extend(transports.into_iter().map(|transport| (&**item, transport)));
        }
    }
    let (lanes, remarks) = if negated { all_but(&named) } else { only(&named) };
    if lanes == LaneSet::default() {
        return Err("it leaves no lane that ucr has".into());
    }
    Ok(Choice { lanes, is_translated: !items.iter().all(is_own), remarks })
}

/// `named` holds each transport after the item of the list that stands for it.
fn only(named: &[(&str, &str)]) -> (LaneSet, Vec<String>) {
    let (mut lanes, mut remarks) = (Vec::new(), Vec::new());
    for &(item, transport) in named {
        match lane_of(transport) {
            Some(lane) => lanes.push(lane),
            None if transport == DYNAMIC => {
                lanes.extend([Rc, Ud]);
                remarks.push(format!("ucr does not have {item}, and allows rc and ud instead"));
            }
            None => remarks.push(format!("ucr does not have {item}")),
        }
    }
    (lanes.into_iter().collect(), remarks)
}

fn all_but(named: &[(&str, &str)]) -> (LaneSet, Vec<String>) {
    let is_named = |transport: &&str| named.iter().any(|it| it.1 == *transport);
    let kept = EQUIVALENTS.iter().filter(|it| !it.1.iter().all(is_named));
    let lanes: LaneSet = kept.map(|it| it.0).collect();
    let remark = |&(item, transport): &(&str, &str)| {
        let lane = lane_of(transport).filter(|&lane| lanes.contains(lane))?;
        Some(format!("leaving out {item} keeps the lane {lane}; name {lane} to turn it off"))
    };
    (lanes, named.iter().filter_map(remark).collect())
}

pub fn lanes(text: &str) -> Parsed<LaneSet> {
    choose(text).map(|choice| choice.lanes)
}
