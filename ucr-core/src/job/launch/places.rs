//! Where the ranks meet under each launcher that offers no channel.

use super::meeting::Place;
use super::names::{is_host, split_port};
use super::variables::{Convention, Env};
use super::{hostlist, pals};
use crate::error::Result;
use crate::job::card::{Membership, job_error};

/// The first task on the step's first node listens. With `-m arbitrary` that is not rank 0. Where
/// components of a heterogeneous step share that node, the first to take the port serves the others.
pub fn slurm(env: Env<'_>, convention: &Convention) -> Result<Place> {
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
    let place = Place::derived(&name, (!one_node).then_some(first), listens);
    Ok(place.served_by("the first task of the step's first node").of_launch(env.id(convention)))
}

pub fn slurm_step(env: Env<'_>) -> Result<String> {
    Ok(format!("{}.{}", env.text("SLURM_JOB_ID")?, env.text("SLURM_STEP_ID")?))
}

pub fn torch(env: Env<'_>, membership: Membership) -> Result<Place> {
    let address = env.text("MASTER_ADDR")?;
    let one_node =
        env.number("LOCAL_WORLD_SIZE").is_ok_and(|local: usize| local == membership.size);
    let [port, run, restarts] =
        ["MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"]
            .map(|name| env.get(name).unwrap_or_default());
    // The restart count is part of the name only on one node, since each node's agent keeps its own.
    // The host never is, because rank 0 may know itself by another name than the others do.
    let name = format!("torchrun {port} {run} {}", if one_node { &restarts } else { "" });
    let place = if one_node {
        Place::derived(&name, None, membership.rank == 0)
    } else {
        // torchrun holds its port itself.
        let free_port = run.is_empty().then_some(&*port);
        on_host(env, &name, host_in("MASTER_ADDR", &address)?.0, free_port, membership)
    };
    Ok(place.of_launch(launch_id(env, membership)))
}

/// For launchers that give every rank the same name for rank 0's host, and a port.
pub fn coordinator(env: Env<'_>, convention: &Convention, membership: Membership) -> Result<Place> {
    let address = env.text(convention.needs)?;
    let (host, port) = host_in(convention.needs, &address)?;
    let port = port.map(str::to_owned).or_else(|| env.get(convention.port?)).unwrap_or_default();
    let place = on_host(env, &format!("coordinator {host} {port}"), host, Some(&port), membership);
    Ok(place.of_launch(launch_id(env, membership)))
}

pub fn pals_application(env: Env<'_>) -> Result<pals::Application> {
    let path = env.text("PALS_APINFO")?;
    pals::read(&path).map_err(|cause| {
        job_error(format!(
            "cannot read PALS_APINFO={path}: {cause}. Make it visible in the container, if there \
             is one, or start the job with `mpiexec --pmi=pmix`"
        ))
        .caused_by(cause)
    })
}

pub fn pals(env: Env<'_>, host: Option<String>, membership: Membership) -> Place {
    let id = env.get("PALS_APID");
    let name = format!("pals {}", id.as_deref().unwrap_or_default());
    Place::derived(&name, host, membership.rank == 0).of_launch(id)
}

/// The id of the launch that has started all of this job's ranks, if one has. A launch of another
/// size is ignored: it may have started only some of the ranks, which would then disagree on the
/// id.
pub fn launch_id(env: Env<'_>, membership: Membership) -> Option<String> {
    let seen = env.visible_launchers();
    // Scripts and torchrun give their launch no id, so that of the enclosing launcher is used.
    let mut launchers = seen.into_iter().filter(|it| !it.id.is_empty());
    env.id(launchers.find(|it| env.size(it) == Some(membership.size))?)
}

fn on_host(env: Env<'_>, name: &str, host: &str, port: Option<&str>, me: Membership) -> Place {
    let place = Place::derived(name, Some(host.to_owned()), me.rank == 0);
    if !env.is_in_pod() {
        return place;
    }
    place.among_pods(port.and_then(|port| port.parse().ok()).filter(|&port| port != 0))
}

fn host_in<'a>(variable: &str, value: &'a str) -> Result<(&'a str, Option<&'a str>)> {
    Some(split_port(value))
        .filter(|(host, _)| is_host(host))
        .ok_or_else(|| job_error(format!("{variable}={value:?} is not a host name or an address")))
}
