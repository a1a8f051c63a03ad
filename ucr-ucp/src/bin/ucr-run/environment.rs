//! The variables that make a command, and the ranks that it launches, send through ucr.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use crate::files::Files;

/// Each value is set under the first name, unless the user has set any of the names.
const STEERING: [(&[&str], &str); 9] = [
    // Left to themselves, neither MPI sends through UCX on one host.
    (&["OMPI_MCA_pml"], "ucx"),
    (&["OMPI_MCA_pml_ucx_tls", "OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_osc_ucx_tls"], "any"),
    (
        &[
            "OMPI_MCA_pml_ucx_devices",
            "OMPI_MCA_opal_common_ucx_devices",
            "OMPI_MCA_osc_ucx_devices",
        ],
        "any",
    ),
    // Open MPI 4 needs `sm` for shared windows. With its priority of 100 it would take others too.
    (&["OMPI_MCA_osc"], "ucx,sm"),
    (&["OMPI_MCA_osc_ucx_priority", "OMPI_MCA_osc_sm_priority", "OMPI_MCA_osc"], "101"),
    (&["OMPI_MCA_spml"], "ucx"),
    (&["MPIR_CVAR_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD", "MPICH_CH4_NETMOD"], "ucx"),
    (
        &[
            "MPIR_CVAR_NOLOCAL",
            "MPIR_CVAR_NO_LOCAL",
            "MPIR_PARAM_NOLOCAL",
            "MPIR_PARAM_NO_LOCAL",
            "MPICH_NOLOCAL",
            "MPICH_NO_LOCAL",
        ],
        "1",
    ),
    // UCXX then opens UCX by name and gets the stand-ins, so that its bundled copy stays on disk.
    (&["RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY"], "true"),
];

/// What Open MPI 5 passes to ranks on other hosts. Hydra and `srun` pass everything.
const FORWARD_LIST: &str = "PMIX_MCA_pmdl_ompi_include_envars";
const FORWARDED_BY_DEFAULT: &str = "OMPI_*,OPAL_*";
const FORWARDED: [&str; 9] = [
    "LD_PRELOAD",
    "LIBUCR_*",
    "UCR_*",
    "UCX_*",
    "MPI_UCX_*",
    "OSHMEM_UCX_*",
    "RAPIDS_LIBUCX_*",
    MOUNTS[0],
    MOUNTS[1],
];

/// Open MPI 4 starts each rank through this command. Its own list of variables to pass on is of no
/// use here, because `mpirun -x` is an error beside it.
const FORK_AGENT: &str = "OMPI_MCA_orte_fork_agent";

/// Apptainer reads both, and warns if they differ.
const MOUNTS: [&str; 2] = ["APPTAINER_MOUNT", "SINGULARITY_MOUNT"];

pub fn prepare(command: &mut Command, files: &Files, traffic: bool) -> io::Result<()> {
    let directory = files.directory();
    if directory.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Err(io::Error::other(format!(
            "{} has a space or a colon in its path, which LD_PRELOAD cannot hold; `ucr-run \
             --install PREFIX` makes a copy elsewhere",
            directory.display()
        )));
    }
    // The user's libraries stay in front, where sanitizers and profilers need to be.
    command.env("LD_PRELOAD", extended(env::var_os("LD_PRELOAD"), ": ", files.preloaded()));
    command.envs(traffic.then_some(("LIBUCR_TRAFFIC", "y")));
    for (names, value) in STEERING {
        if names.iter().all(|name| env::var_os(name).is_none()) {
            command.env(names[0], value);
        }
    }

    let forwarded = env::var_os(FORWARD_LIST).or(Some(FORWARDED_BY_DEFAULT.into()));
    command.env(FORWARD_LIST, extended(forwarded, ",", FORWARDED));
    if env::var_os(FORK_AGENT).is_none() {
        let mut agent = files.program.clone().into_os_string();
        agent.push(if traffic { " --traffic --" } else { " --" });
        command.env(FORK_AGENT, agent);
    }

    // A container inherits `LD_PRELOAD`, so it needs the libraries at the same path.
    let path = directory.to_string_lossy().replace('"', "\"\"");
    let mount = format!("type=bind,\"source={path}\",\"destination={path}\"");
    let mounts = extended(MOUNTS.iter().find_map(env::var_os), "\n", [mount]);
    command.envs(MOUNTS.map(|name| (name, &mounts)));
    Ok(())
}

/// A list with those of the items appended that it lacks. The first separator joins them.
fn extended(
    list: Option<OsString>,
    separators: &str,
    items: impl IntoIterator<Item: AsRef<OsStr>>,
) -> OsString {
    let mut list = list.unwrap_or_default();
    for item in items {
        let mut present = list.as_bytes().split(|byte| separators.as_bytes().contains(byte));
        if !present.any(|it| it == item.as_ref().as_bytes()) {
            list.push(if list.is_empty() { "" } else { &separators[..1] });
            list.push(item);
        }
    }
    list
}
