//! The shell of `srun --pty`. It has the variables of a step's first task, but the other tasks had
//! no input and have ended, so a program that is started from it is no rank of that step.

use super::ancestry::Ancestor;
use super::variables::{Env, is_daemon};

/// Slurm sets it in every task of such a step, and steps that are started from there inherit it.
pub const MARK: &str = "SLURM_PTY_PORT";

/// Whether an interactive shell is nearer than any launcher's daemon.
pub fn is_below_shell(ancestors: &[Ancestor]) -> bool {
    ancestors.iter().take_while(|it| !is_daemon(&it.name)).any(Ancestor::is_interactive_shell)
}

/// The variables in `env`, without the step's own if they have come through its shell.
pub fn without_step(env: Env<'_>, is_below_shell: bool) -> impl Fn(&str) -> Option<String> {
    let has_own_pmi = env.get("PMI_RANK") == env.get("SLURM_PROCID")
        && env.get("PMI_SIZE") == env.get("SLURM_STEP_NUM_TASKS")
        && env.any(&["PMI_JOBID"]);
    let families =
        [("SLURM_", true), ("PMI_", has_own_pmi), ("PMIX_", env.slurm_pmix_step().is_some())];
    let applies = is_below_shell && env.any(&[MARK]);
    move |name| {
        let is_steps = families.iter().any(|&(prefix, is_own)| is_own && name.starts_with(prefix));
        env.get(name).filter(|_| !(applies && is_steps))
    }
}
