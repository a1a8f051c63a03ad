//! Turns the settings and the launchers' variables into a rank, a size and a way to reach the other
//! ranks.

use super::meeting::Place;
use super::nesting::{self, Ancestry, RUN_ALONE};
use super::variables::{Convention, Env, PMI_PORT, is_daemon};
use super::{Channel, Launch, Launcher, interactive, places, pmi, with_remedy};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::job::card::{Membership, job_error};

pub fn detect(config: &Config, env: Env<'_>, ancestry: Ancestry<'_>) -> Result<Launch> {
    let is_typed = env.any(&[interactive::MARK]) && interactive::is_below_shell(&ancestry());
    let lookup = interactive::without_step(env, is_typed);
    let env = Env(&lookup);
    let membership = match (config.rank, config.size) {
        (Some(rank), Some(size)) => Membership::new(rank, size, "UCR_RANK and UCR_SIZE")?,
        (Some(_), None) => return Err(incomplete("UCR_RANK", "UCR_SIZE")),
        (None, size) => {
            let innermost = nesting::innermost(env, ancestry)?;
            if size.is_none() && config.root.is_none() {
                return by_launcher(env, innermost, ancestry);
            }
            let set = if size.is_some() { "UCR_SIZE" } else { "UCR_ROOT" };
            let convention = innermost.or_else(|| size.and(env.task_starter()));
            membership_at_root(env, convention.ok_or_else(|| incomplete(set, "UCR_RANK"))?, size)?
        }
    };
    let channel = match &config.root {
        Some(root) => {
            let place = Place::given(root, membership.rank == 0)?;
            Channel::Meeting(membership, place.of_launch(places::launch_id(env, membership)))
        }
        None if membership == Membership::ALONE => Channel::Alone,
        None => return Err(incomplete("UCR_SIZE", "UCR_ROOT")),
    };
    Ok(Launch { hint: hint(env, Launcher::Manual), ..Launch::new(Launcher::Manual, channel) })
}

fn incomplete(set: &str, unset: &str) -> Error {
    job_error(format!(
        "{set} is set but {unset} is not; ranks started by hand each need UCR_RANK, UCR_SIZE and \
         UCR_ROOT=host:port"
    ))
}

fn by_launcher(
    env: Env<'_>,
    innermost: Option<&Convention>,
    ancestry: Ancestry<'_>,
) -> Result<Launch> {
    let alone = Launch::new(Launcher::None, Channel::Alone);
    let Some(convention) = innermost else {
        nesting::check_nothing_was_dropped(&ancestry())?;
        return Ok(alone);
    };
    let settings = env.settings_to_meet(convention);
    let Some(launcher) = env.launcher(convention) else {
        if env.size(convention) == Some(1) {
            return Ok(alone);
        }
        return Err(job_error(format!(
            "this process was started by {}, through which ucr cannot join. Set {settings}; \
             {RUN_ALONE}",
            env.quote(convention)
        )));
    };
    let channel = channel(env, convention, launcher).map_err(|it| with_remedy(it, &settings))?;
    let step = match launcher {
        Launcher::Pmix => env.slurm_pmix_step(),
        Launcher::Slurm => places::slurm_step(env).ok(),
        _ => None,
    };
    let if_alone = rival(env, convention, ancestry).map(|rival| {
        job_error(format!(
            "{} offers a job of one, but {} shows too. {}; {RUN_ALONE}",
            env.quote(convention),
            env.quote(rival),
            env.unset_outer([convention, rival])
        ))
    });
    Ok(Launch { launcher, channel, step, settings, hint: hint(env, launcher), if_alone })
}

/// A launcher of several ranks that may lie inside this one, whose variables hold no size.
fn rival(
    env: Env<'_>,
    convention: &Convention,
    ancestry: Ancestry<'_>,
) -> Option<&'static Convention> {
    if convention.size.is_some() {
        return None;
    }
    let is_several = |it: &&Convention| {
        env.size(it).is_some_and(|size| size > 1)
            || env.number(it.rank).is_ok_and(|rank: usize| rank > it.first_rank)
    };
    let is_innermost = || {
        let daemon = ancestry().into_iter().find(|it| is_daemon(&it.name));
        daemon.is_some_and(|it| convention.daemons.contains(&it.name.as_str()))
    };
    let rival = env.visible_launchers().into_iter().find(is_several);
    rival.filter(|_| *convention != PMI_PORT || !is_innermost())
}

fn channel(env: Env<'_>, convention: &Convention, launcher: Launcher) -> Result<Channel> {
    match launcher {
        Launcher::Pmi if *convention == PMI_PORT => {
            let (id, address) = (env.number("PMI_ID")?, env.text("PMI_PORT")?);
            Ok(Channel::Pmi(pmi::Access::Port { id, address }))
        }
        Launcher::Pmi => {
            let fd = env.number("PMI_FD")?;
            Ok(Channel::Pmi(pmi::Access::Inherited {
                membership: membership(env, convention)?,
                fd,
            }))
        }
        Launcher::Pmix => {
            env.text("PMIX_NAMESPACE")?;
            Ok(Channel::Pmix { rank: env.number("PMIX_RANK")? })
        }
        Launcher::Pals => {
            let application = places::pals_application(env)?;
            let membership = sized(env, convention, application.size, "PALS_APINFO")?;
            Ok(Channel::Meeting(membership, places::pals(env, application.host, membership)))
        }
        _ => {
            let membership = membership(env, convention)?;
            let place = match launcher {
                _ if membership == Membership::ALONE => return Ok(Channel::Alone),
                Launcher::Slurm => places::slurm(env, convention)?,
                Launcher::Kubeflow => places::coordinator(env, convention, membership)?,
                _ => places::torch(env, membership)?,
            };
            Ok(Channel::Meeting(membership, place))
        }
    }
}

/// What the variables suggest as the cause of a long wait, as sentences that continue a message.
fn hint(env: Env<'_>, launcher: Launcher) -> &'static str {
    let several_in_each_pod = env.number("PET_NPROC_PER_NODE").is_ok_and(|count: usize| count > 1)
        && env.get("WORLD_SIZE") != env.get("PET_NNODES");
    if launcher == Launcher::Torchrun && several_in_each_pod && !env.any(&["LOCAL_RANK"]) {
        ". WORLD_SIZE counts PET_NPROC_PER_NODE processes in each pod: start them with `torchrun \
         --no-python`, or set nprocPerNode to 1"
    } else if env.is_in_pod() && !matches!(launcher, Launcher::Pmi | Launcher::Pmix) {
        ". A pod's name needs a headless Service with publishNotReadyAddresses, and a Service with \
         a cluster IP forwards only the ports that it lists"
    } else if env.any(&[interactive::MARK]) && launcher != Launcher::Manual {
        ". In a step of `srun --pty` only the first task has input, so the others may have ended: \
         start the ranks with `srun --overlap`, or set UCR_RANK=0 and UCR_SIZE=1 to run alone"
    } else {
        ""
    }
}

/// From the launcher's variables, which hold a size.
fn membership(env: Env<'_>, convention: &Convention) -> Result<Membership> {
    let name = convention.size.unwrap_or_default();
    sized(env, convention, env.number(name)?, name)
}

/// `given_size` is `UCR_SIZE`, which serves launchers that tell no size.
fn membership_at_root(
    env: Env<'_>,
    convention: &Convention,
    given_size: Option<usize>,
) -> Result<Membership> {
    let launcher = env.quote(convention);
    match (env.size(convention), given_size) {
        _ if env.number::<usize>(convention.rank).is_err() => Err(job_error(format!(
            "{launcher} gives this process no rank. Set {}",
            env.settings_to_meet(convention)
        ))),
        (Some(size), Some(given)) if given != size => Err(job_error(format!(
            "UCR_SIZE={given} contradicts {launcher}; unset it, or set UCR_RANK too"
        ))),
        (Some(_), _) => membership(env, convention),
        (None, Some(given)) => sized(env, convention, given, "UCR_SIZE"),
        (None, None) => Err(job_error(format!(
            "UCR_ROOT is set, but the variables of {launcher} hold no size. Set UCR_SIZE to the \
             number of ranks"
        ))),
    }
}

fn sized(env: Env<'_>, convention: &Convention, size: usize, source: &str) -> Result<Membership> {
    let rank = env.number::<usize>(convention.rank)?.saturating_sub(convention.first_rank);
    Membership::new(rank, size, &format!("{} and {source}", convention.rank))
}

#[cfg(test)]
mod tests;
