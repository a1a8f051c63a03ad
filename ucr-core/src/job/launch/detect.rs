//! Turns the settings and the launchers' variables into a rank, a size and a way to reach the other
//! ranks.

use super::meeting::Place;
use super::nesting::{self, Ancestry, RUN_ALONE};
use super::variables::{Convention, Env};
use super::{Channel, Launch, Launcher, hostlist};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::job::card::{Membership, job_error};

pub fn detect(config: &Config, env: Env<'_>, ancestry: Ancestry<'_>) -> Result<Launch> {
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
            membership_under(env, convention.ok_or_else(|| incomplete(set, "UCR_RANK"))?, size)?
        }
    };
    let channel = match &config.root {
        Some(root) => {
            let id = launch_id(env, membership);
            Channel::Meeting(
                membership,
                Place::given(root, membership.rank == 0)?.of_launch(id.as_deref()),
            )
        }
        None if membership == Membership::ALONE => Channel::Alone,
        None => return Err(incomplete("UCR_SIZE", "UCR_ROOT")),
    };
    Ok(Launch { launcher: Launcher::Manual, channel, step: None })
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
    let alone = Launch { launcher: Launcher::None, channel: Channel::Alone, step: None };
    let Some(convention) = innermost else {
        nesting::check_nothing_was_dropped(&ancestry())?;
        return Ok(alone);
    };
    let Some(launcher) = convention.launcher else {
        if env.size(convention) == Some(1) {
            return Ok(alone);
        }
        return Err(no_channel(env, convention));
    };
    let channel = match launcher {
        Launcher::Pmi => {
            let descriptor = env.number("PMI_FD")?;
            Channel::Pmi(membership_under(env, convention, None)?, descriptor)
        }
        Launcher::Pmix => {
            env.text("PMIX_NAMESPACE")?;
            let is_several = |it: &&Convention| {
                env.size(it).is_some_and(|size| size > 1)
                    || env.number(it.rank).is_ok_and(|rank: usize| rank > 0)
            };
            let rival = env.visible_launchers().into_iter().find(is_several);
            let rival = rival.filter(|_| convention.size.is_none()).map(|it| env.quote(it));
            Channel::Pmix { rank: env.number("PMIX_RANK")?, rival }
        }
        _ => match membership_under(env, convention, None)? {
            Membership::ALONE => Channel::Alone,
            membership if launcher == Launcher::Slurm => Channel::Meeting(
                membership,
                slurm_place(env)?.of_launch(env.id(convention).as_deref()),
            ),
            membership => Channel::Meeting(membership, torch_place(env, membership)?),
        },
    };
    let step = match launcher {
        Launcher::Pmix => env.slurm_pmix_step(),
        Launcher::Slurm => slurm_step(env).ok(),
        _ => None,
    };
    Ok(Launch { launcher, channel, step })
}

fn no_channel(env: Env<'_>, convention: &Convention) -> Error {
    let needed = if env.number::<usize>(convention.rank).is_err() {
        "UCR_RANK, UCR_SIZE and "
    } else if env.size(convention).is_none() {
        "UCR_SIZE to the number of ranks, and "
    } else {
        ""
    };
    job_error(format!(
        "this process was started by {}, through which ucr cannot join. Set \
         {needed}UCR_ROOT=host:port (rank 0's host) on every rank; {RUN_ALONE}",
        env.quote(convention)
    ))
}

/// `given_size` is `UCR_SIZE`, which serves launchers that tell no size.
fn membership_under(
    env: Env<'_>,
    convention: &Convention,
    given_size: Option<usize>,
) -> Result<Membership> {
    let (size_name, size) = match (convention.size, given_size) {
        (Some(name), None) if convention.launcher.is_some() => (name, env.number(name)?),
        (Some(name), _) if env.size(convention).is_some() => (name, env.number(name)?),
        (_, Some(size)) => ("UCR_SIZE", size),
        (_, None) => return Err(no_channel(env, convention)),
    };
    if let Some(given) = given_size.filter(|&given| given != size) {
        return Err(job_error(format!(
            "UCR_SIZE={given} contradicts {}; unset it, or set UCR_RANK too",
            env.quote(convention)
        )));
    }
    let rank = env.number::<usize>(convention.rank)?.saturating_sub(convention.first_rank);
    Membership::new(rank, size, &format!("{} and {size_name}", convention.rank))
}

/// The id of the launch that has started all of this job's ranks, if one has. A launch of another
/// size is ignored: it may have started only some of the ranks, which would then disagree on the
/// id.
fn launch_id(env: Env<'_>, membership: Membership) -> Option<String> {
    let seen = env.visible_launchers();
    // Scripts and torchrun give their launch no id, so that of the enclosing launcher is used.
    let mut launchers = seen.into_iter().filter(|it| !it.id.is_empty());
    env.id(launchers.find(|it| env.size(it) == Some(membership.size))?)
}

/// The first task on the step's first node listens. With `-m arbitrary` that is not rank 0.
fn slurm_place(env: Env<'_>) -> Result<Place> {
    let list = env.text("SLURM_STEP_NODELIST")?;
    let first = hostlist::first(&list).ok_or_else(|| {
        job_error(format!("SLURM_STEP_NODELIST={list:?} is not a Slurm node list"))
    })?;
    // A heterogeneous step sorts its list, but numbers its nodes by component.
    let on_first = match env.get("SLURMD_NODENAME") {
        Some(own) => own == first,
        None => env.number::<u32>("SLURM_NODEID")? == 0,
    };
    let listens = on_first && env.number::<u32>("SLURM_LOCALID")? == 0;
    let one_node = env.number("SLURM_STEP_NUM_NODES").is_ok_and(|nodes: u32| nodes == 1);
    let name = format!("slurm {}", slurm_step(env)?);
    Ok(Place::derived(&name, (!one_node).then_some(first), listens))
}

fn slurm_step(env: Env<'_>) -> Result<String> {
    Ok(format!("{}.{}", env.text("SLURM_JOB_ID")?, env.text("SLURM_STEP_ID")?))
}

fn torch_place(env: Env<'_>, membership: Membership) -> Result<Place> {
    let host = env.text("MASTER_ADDR")?;
    let one_node =
        env.number("LOCAL_WORLD_SIZE").is_ok_and(|local: usize| local == membership.size);
    let [port, run, restarts] =
        ["MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"]
            .map(|name| env.get(name).unwrap_or_default());
    // The restart count is part of the name only on one node, since each node's agent keeps its own.
    let name = format!("torchrun {port} {run} {}", if one_node { &restarts } else { "" });
    let place = Place::derived(&name, (!one_node).then_some(host), membership.rank == 0);
    Ok(place.of_launch(launch_id(env, membership).as_deref()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 \
        SLURM_STEP_NODELIST=n[3-4] SLURM_NODELIST=n[1-8] SLURM_NODEID=0 SLURM_LOCALID=0";
    const PMI: &str = "PMI_RANK=2 PMI_SIZE=3 PMI_FD=9";
    const PMIX: &str = "PMIX_RANK=2 PMIX_NAMESPACE=x";
    const TORCH: &str = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=a";

    fn under(variables: &[&str]) -> Result<Launch> {
        let words = variables.iter().flat_map(|text| text.split_whitespace());
        let pairs: Vec<_> = words.map(|word| word.split_once('=').unwrap()).collect();
        let mut settings = pairs.iter().filter(|(name, _)| name.starts_with("UCR_"));
        let config = settings.try_fold(Config::default(), |it, pair| it.set(pair.0, pair.1))?;
        let lookup = |name: &str| pairs.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        detect(&config, Env(&lookup), &Vec::new)
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let cases: [(&[&str], _); 12] = [
            (&[], Launcher::None),
            (&["SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0"], Launcher::None),
            (&["SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1"], Launcher::None),
            (&["SLURM_STEP_ID=-5 SLURM_PROCID=0"], Launcher::None),
            (&[STEP], Launcher::Slurm),
            (&[STEP, "PMI_RANK=1 PMI_SIZE=4 PMI_LOCAL_RANK=1"], Launcher::Slurm),
            (&[STEP, PMIX], Launcher::Pmix),
            (&[STEP, PMIX, PMI], Launcher::Pmi),
            (&[STEP, PMIX, PMI, "OMPI_COMM_WORLD_RANK=2"], Launcher::Pmix),
            (&[STEP, TORCH], Launcher::Torchrun),
            (&[STEP, PMI, TORCH, "TORCHELASTIC_RUN_ID=none"], Launcher::Torchrun),
            (&[STEP, PMI, TORCH, "UCR_RANK=0 UCR_SIZE=1"], Launcher::Manual),
        ];
        for (variables, launcher) in cases {
            assert_eq!(under(variables).unwrap().launcher, launcher, "{variables:?}");
        }
    }

    #[test]
    fn a_step_meets_on_its_own_first_node() {
        for (node, listens) in [
            ("", true),
            ("SLURMD_NODENAME=n3 SLURM_NODEID=1", true),
            ("SLURMD_NODENAME=n4 SLURM_NODEID=0", false),
        ] {
            let place = Place::derived("slurm 7.0", Some("n3".to_owned()), listens);
            let expected =
                Channel::Meeting(Membership { rank: 1, size: 4 }, place.of_launch(Some("7.0.")));
            assert_eq!(under(&[node, STEP]).unwrap().channel, expected, "{node}");
        }
    }

    #[test]
    fn a_root_replaces_the_launchers_channel() {
        let launch = under(&["PMI_RANK=2 PMI_SIZE=3 UCR_ROOT=a:1"]).unwrap();
        let place = Place::given("a:1", false).unwrap();
        assert_eq!(launch.channel, Channel::Meeting(Membership { rank: 2, size: 3 }, place));
    }

    #[test]
    fn half_a_launcher_is_an_error_that_names_the_variable() {
        for (variables, named) in [
            ("UCR_RANK=0", "UCR_SIZE is not"),
            ("UCR_SIZE=2", "UCR_RANK is not"),
            ("UCR_ROOT=a:1", "UCR_RANK is not"),
            ("UCR_RANK=0 UCR_SIZE=2", "UCR_ROOT is not"),
            ("UCR_RANK=2 UCR_SIZE=2 UCR_ROOT=a:1", "rank 2 is outside"),
            ("UCR_RANK=0 UCR_SIZE=9999999 UCR_ROOT=a:1", "1048576"),
            ("PMI_RANK=0 PMI_SIZE=2", "not PMI_FD"),
            ("PMI_RANK=x PMI_SIZE=2 PMI_FD=3", "PMI_RANK=\"x\""),
            ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "not PMIX_NAMESPACE"),
            ("RANK=0 WORLD_SIZE=2", "not MASTER_ADDR"),
            ("SLURM_PROCID=3", "not SLURM_STEP_NUM_TASKS"),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "not SLURM_STEP_NODELIST"),
        ] {
            let error = under(&[variables]).unwrap_err().to_string();
            assert!(error.contains(named), "{variables}: {error}");
        }
    }
}
