//! Decides which of the launchers whose variables are set has started this process.

use super::ancestry::Ancestor;
use super::interactive;
use super::variables::{Convention, Env, FLUX_SHELL, OPEN_MPI, PMI};
use crate::error::Result;
use crate::job::card::job_error;

/// The remedy for a process that is not a rank, although a launcher's variables are set.
pub const RUN_ALONE: &str = "to run this process alone, set UCR_RANK=0 and UCR_SIZE=1";

/// Reads the ancestors, which is needed only where the variables leave a doubt.
pub type Ancestry<'a> = &'a dyn Fn() -> Vec<Ancestor>;

/// The launcher whose job this process belongs to.
pub fn innermost(env: Env<'_>, ancestry: Ancestry<'_>) -> Result<Option<&'static Convention>> {
    let seen = env.visible_launchers();
    let Some(&usual) = seen.first() else { return Ok(None) };
    if seen.iter().all(|it| env.size(it) == env.size(usual)) {
        return Ok(Some(usual));
    }
    let is_single = |it: &&Convention| env.size(it) == Some(1);
    let nearest = match nearest(env, &seen, &ancestry()) {
        Some(nearest) => nearest,
        None => match seen.iter().find(|it| !is_single(it)) {
            Some(several) if is_single(&usual) => {
                return Err(job_error(format!(
                    "cannot tell whether {} or {} started this process. {}; {RUN_ALONE}",
                    env.quote(usual),
                    env.quote(several),
                    env.unset_outer([usual, several])
                )));
            }
            _ => return Ok(Some(usual)),
        },
    };
    // If one ancestor set the variables of several launchers, those with a size of 1 were inherited
    // from an outer launch.
    let inner = nearest.iter().copied().find(|it| !is_single(it)).unwrap_or(nearest[0]);
    // One launcher may set several families of variables, and scripts copy its numbers into other
    // variables.
    let is_alias = |it: &&Convention| match (env.size(it), env.size(inner)) {
        (Some(one), Some(other)) => one == other,
        _ => {
            env.get(it.rank) == env.get(inner.rank)
                && env.launcher(inner).is_none()
                && !is_single(it)
        }
    };
    Ok(Some(seen.into_iter().find(|it| *it == inner || is_alias(it)).unwrap_or(inner)))
}

/// Those of `seen` whose variables were set last on the way down to this process: at least one.
fn nearest(
    env: Env<'_>,
    seen: &[&'static Convention],
    ancestors: &[Ancestor],
) -> Option<Vec<&'static Convention>> {
    for ancestor in ancestors {
        let select = |keep: &dyn Fn(&Convention) -> bool| {
            Some(Vec::from_iter(seen.iter().copied().filter(|it| keep(it))))
                .filter(|chosen| !chosen.is_empty())
        };
        let lookup = |name: &str| ancestor.variable(name);
        let differs = |name| Env(&lookup).get(name) != env.get(name);
        let is_new = |it: &Convention| differs(it.rank) || it.size.is_some_and(differs);
        let is_its = |it: &Convention| it.daemons.contains(&ancestor.name.as_str());
        // A daemon may have several conventions, and have inherited the variables of one of them.
        if let Some(started) = select(&|it| is_its(it) && is_new(it)).or_else(|| select(&is_its)) {
            return Some(started);
        }
        if let Some(new) = select(&is_new).filter(|_| ancestor.variables.is_some()) {
            return Some(new);
        }
    }
    // An ancestor whose variables cannot be read is no launcher's daemon, or its name would have
    // matched above, so it is taken to have passed all of `seen` on. The topmost does not count,
    // because a container's first process hides all that lies above it.
    let (_, below_top) = ancestors.split_last()?;
    below_top.iter().any(|it| it.variables.is_none()).then(|| seen.to_vec())
}

/// Fails if a launcher has started several of this process, whose variables did not reach it.
pub fn check_nothing_was_dropped(ancestors: &[Ancestor]) -> Result<()> {
    let is_typed = interactive::is_below_shell(ancestors);
    // A Flux instance is no rank of what started it, and removes those variables on purpose.
    for ancestor in ancestors.iter().take_while(|it| !it.name.starts_with("flux-broker")) {
        let name = ancestor.name.as_str();
        let lookup = |name: &str| ancestor.variable(name);
        let lookup = interactive::without_step(Env(&lookup), is_typed);
        let theirs = Env(&lookup);
        let seen = theirs.visible_launchers();
        let launcher = if [OPEN_MPI, PMI].iter().any(|it| it.daemons.contains(&name)) {
            "an MPI launcher".to_owned()
        } else if name == FLUX_SHELL {
            "Flux".to_owned()
        } else if let Some(several) = seen.iter().find(|it| theirs.size(it) != Some(1)) {
            theirs.quote(several)
        } else if seen.is_empty() {
            continue;
        } else {
            return Ok(());
        };
        let is_hydra = ancestors.iter().any(|it| PMI.daemons.contains(&it.name.as_str()));
        let also = if is_hydra { " together with `mpiexec -pmi-port`" } else { "" };
        return Err(job_error(format!(
            "this process runs under {launcher}, whose variables were dropped at or below \
             `{name}`. Let them through, as `sudo -E` does{also}; {RUN_ALONE}"
        )));
    }
    Ok(())
}
