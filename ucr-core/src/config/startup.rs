//! What the settings do to the process when a context is made with them.

use std::sync::atomic::{AtomicBool, Ordering};

use ucr_transports::{logging, verbs};

use super::{Config, grammar, transports};
use crate::log::log;

/// Relaxed: it orders no other memory.
static HAS_ADVISED_ON_UCX: AtomicBool = AtomicBool::new(false);

impl Config {
    /// Sets the level of the log, settles what was left to a trial, and logs where ucr does not do
    /// what a setting in UCX's terms asks.
    pub(crate) fn take_effect(&mut self) {
        // A context without a level of its own leaves the one that another has chosen.
        if self.given("UCR_LOG_LEVEL").is_some() {
            logging::choose_level(self.log_level);
        }
        if self.given("UCR_IB_FORK_INIT").is_some_and(grammar::is_try) {
            self.ib_fork_init = verbs::fork_init();
        }
        if let Some(Ok(choice)) = self.given("UCR_TLS").map(transports::choose) {
            choice.remarks.iter().for_each(|remark| log!(warn, "UCR_TLS: {remark}"));
        }
        if !self.ucx_variables.is_empty() && !HAS_ADVISED_ON_UCX.swap(true, Ordering::Relaxed) {
            // These are no warning, since they may be meant for an MPI and nothing would end it.
            for variable in
                self.ucx_variables.iter().filter(|it| Self::counterpart_of(it).is_none())
            {
                log!(info, "ucr does not read {variable}, and has no setting like it");
            }
            if let Some(warning) = self.take_ucx_warning() {
                log!(warn, "{warning}");
            }
        }
    }
}
