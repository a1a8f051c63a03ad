//! Which of ucr's settings does the work of each of UCX's.

use super::table::DECLARED;
use super::{Config, PREFIX};

pub(super) const UCX_PREFIX: &str = "UCX_";

/// Each of ucr's settings that UCX has under other names, with those names.
const RENAMED: [(&str, &[&str]); 8] = [
    ("UCR_TLS", &["SHM_DEVICES"]),
    ("UCR_PEER_TIMEOUT", &["UD_TIMEOUT", "UD_VERBS_TIMEOUT"]),
    ("UCR_LOG_LEVEL", &["PROTO_INFO"]),
    ("UCR_IB_TIMEOUT", &["RC_TIMEOUT", "RC_VERBS_TIMEOUT", "RC_MLX5_TIMEOUT"]),
    ("UCR_IB_RELAXED_ORDERING", &["IB_PCI_RELAXED_ORDERING"]),
    ("UCR_MAX_RAILS", &["MAX_RNDV_RAILS", "MAX_RNDV_LANES"]),
    ("UCR_REGISTRATION_CACHE", &["RCACHE_MAX_SIZE", "RCACHE_ENABLE"]),
    ("UCR_RC_MAX_PEERS", &["RC_MAX_NUM_EPS", "RC_VERBS_MAX_NUM_EPS"]),
];

/// Environment modules and build scripts keep UCX's directory in this variable.
const NO_SETTING: &str = "ROOT";

impl Config {
    /// The setting that does the work of one of UCX's, which is named with or without `UCX_`.
    ///
    /// ```
    /// # use ucr_core as ucr;
    /// assert_eq!(ucr::Config::counterpart_of("UCX_MAX_RNDV_RAILS"), Some("UCR_MAX_RAILS"));
    /// assert_eq!(ucr::Config::counterpart_of("UCX_MEMTYPE_CACHE"), None);
    /// ```
    pub fn counterpart_of(ucx_name: &str) -> Option<&'static str> {
        let stem = ucx_name.strip_prefix(UCX_PREFIX).unwrap_or(ucx_name);
        let renamed = RENAMED.iter().find(|it| it.1.contains(&stem)).map(|it| it.0);
        let mut names = DECLARED.iter().map(|declared| declared.name);
        renamed.or(names.find(|name| name[PREFIX.len()..] == *stem && stem != NO_SETTING))
    }

    /// Says which settings to use in place of the `UCX_*` variables that
    /// [`from_env`](Self::from_env) has found. Those whose counterpart is set are left out.
    ///
    /// The first context of a process logs this, unless the caller has taken it, as a program does
    /// that follows those variables itself.
    pub fn take_ucx_warning(&mut self) -> Option<String> {
        let variables = std::mem::take(&mut self.ucx_variables);
        let advice = Vec::from_iter(variables.iter().filter_map(|variable| {
            let own = Self::counterpart_of(variable).filter(|own| self.given(own).is_none())?;
            Some(format!("{own} instead of {variable}"))
        }));
        (!advice.is_empty())
            .then(|| format!("ucr does not read UCX's settings; set {}", advice.join(", and ")))
    }
}
