//! Runs a client's shell script in namespaces where its UCX cannot be loaded.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use ucr_testkit::Finished;

use crate::traffic::{Traffic, Transport};

/// The directory of the programs and inputs that the clients run. Scripts know it as `$SOURCES`.
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");

/// Leaves the clients no path but UCP, whatever `ucr-run` would choose.
const STEERING: [(&str, &str); 7] = [
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_osc", "ucx"),
    ("OMPI_MCA_spml", "ucx"),
    ("OMPI_MCA_pml_ucx_tls", "any"),
    ("OMPI_MCA_pml_ucx_devices", "any"),
    ("MPIR_CVAR_CH4_NETMOD", "ucx"),
    ("MPIR_CVAR_NOLOCAL", "1"),
];

/// Lets ranks run as the namespace's root, and take turns on few processors.
const SMALL_MACHINE: [(&str, &str); 10] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1"),
    ("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "16"),
    ("OMP_NUM_THREADS", "1"),
    ("OPENBLAS_NUM_THREADS", "1"),
];

/// The prefix that `tools/install-peers` makes for `name`.
pub fn prefix(name: &str) -> PathBuf {
    let peers = env::var_os("UCR_PEERS").map(PathBuf::from);
    let prefix = peers.unwrap_or_else(|| env::home_dir().unwrap().join(".cache/ucr")).join(name);
    assert!(prefix.is_dir(), "{} is missing: run tools/install-peers {name}", prefix.display());
    prefix
}

/// An installation, and a working directory that outlives the scripts which run in it.
pub struct Sandbox {
    prefix: PathBuf,
    directory: PathBuf,
    /// Shell patterns of the files and directories that hold the real UCX.
    ucx: String,
    variables: Vec<(&'static str, PathBuf)>,
    /// Only a hang takes this long.
    seconds: u32,
}

impl Sandbox {
    /// For a prefix from conda-forge.
    pub fn conda(name: &str) -> Self {
        let prefix = prefix(name);
        let ucx = format!("{0}/lib/libuc[pstm].so.0 {0}/lib/ucx", prefix.display());
        Self::new(prefix, ucx)
    }

    pub fn new(prefix: PathBuf, ucx: String) -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        // Relaxed is enough for a number that only has to be unique.
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let name = format!("client-{}-{number}", std::process::id());
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::create_dir_all(&directory).unwrap();
        Self { prefix, directory, ucx, variables: Vec::new(), seconds: 60 }
    }

    pub fn variable(mut self, name: &'static str, value: impl Into<PathBuf>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    pub fn seconds(mut self, seconds: u32) -> Self {
        self.seconds = seconds;
        self
    }

    /// Runs `script` as it would run without ucr. It must succeed.
    #[track_caller]
    pub fn run_without_ucr(&self, script: &str) -> Finished {
        finish(&mut self.isolated(), script)
    }

    /// Runs `script` under `ucr-run`. It must succeed, and ucr must have carried its `traffic`.
    #[track_caller]
    pub fn run(&self, traffic: Traffic, script: &str) -> Finished {
        let mut command = self.isolated();
        if traffic.transport == Transport::Tcp {
            command.env("UCX_TLS", "tcp");
        }
        if env::var_os("UCR_TEST_REAL_UCX").is_some() {
            return finish(&mut command, script);
        }
        command.env("HIDE", &self.ucx).args([env!("CARGO_BIN_EXE_ucr-run"), "--traffic"]);
        let run = finish(&mut command, script);
        if let Err(fault) = traffic.check(&run.stderr) {
            panic!("{fault}: {script}\n{run}");
        }
        run
    }

    fn isolated(&self) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--verbose", "--signal=KILL", &self.seconds.to_string()]);
        command.arg(Path::new(SOURCES).join("isolate.sh")).current_dir(&self.directory);
        let debugging = ["UCR_LOG_LEVEL", "RUST_BACKTRACE"];
        command.env_clear().envs(env::vars().filter(|(name, _)| debugging.contains(&&**name)));
        command.env("PATH", format!("{}/bin:/usr/sbin:/usr/bin:/sbin:/bin", self.prefix.display()));
        command.env("PREFIX", &self.prefix).env("SOURCES", SOURCES);
        command.envs([("HOME", "/dev/shm"), ("TMPDIR", "/dev/shm")]);
        command.envs(STEERING).envs(SMALL_MACHINE).envs(self.variables.iter().cloned());
        command
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.directory);
    }
}

#[track_caller]
fn finish(command: &mut Command, script: &str) -> Finished {
    let output = command.args(["sh", "-ec", script]).output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
    let run = Finished { status: output.status, stdout, stderr };
    assert!(run.status.success(), "{script}\n{run}");
    run
}
