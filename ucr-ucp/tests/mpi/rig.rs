//! Builds C programs against an installed MPI, and runs them where its UCX cannot be loaded.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use ucr_testkit::Finished;

const UCR_RUN: &str = env!("CARGO_BIN_EXE_ucr-run");

/// Only a hang takes this long.
const LIMIT: &str = "60s";

/// Runs in new namespaces, with the installation as `$0`. The network has only loopback.
const HIDE_UCX: &str = r#"
    ip link set lo up
    for library in "$0"/lib/libuc[pstm].so.0; do mount --bind /dev/null "$library"; done
    mount -t tmpfs none "$0/lib/ucx"
    mount -t tmpfs none /dev/shm
    exec setpriv --bounding-set -all --no-new-privs "$@""#;

/// A program, in a directory of its own.
pub struct Program {
    prefix: PathBuf,
    directory: PathBuf,
}

impl Program {
    /// `peer` names an installation of `tools/install-peers`, and `source` is relative to the crate.
    pub fn build(peer: &str, source: &str, library: &str) -> Self {
        static BUILT: AtomicUsize = AtomicUsize::new(0);
        let peers = env::var_os("UCR_PEERS").map(PathBuf::from);
        let prefix =
            peers.unwrap_or_else(|| env::home_dir().unwrap().join(".cache/ucr")).join(peer);
        // Relaxed is enough for a number that only has to be unique.
        let name = format!("mpi-{}-{}", std::process::id(), BUILT.fetch_add(1, Ordering::Relaxed));
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::create_dir_all(&directory).unwrap();
        let at = prefix.display();
        let mut compiler = Command::new("cc");
        compiler.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(source));
        compiler.args([format!("-I{at}/include"), format!("-L{at}/lib"), format!("-l{library}")]);
        compiler.arg(format!("-Wl,-rpath,{at}/lib,--allow-shlib-undefined"));
        compiler.args(["-O2", "-pthread", "-o"]).arg(directory.join("program"));
        assert!(compiler.status().unwrap().success(), "{compiler:?}");
        Self { prefix, directory }
    }

    /// Runs a line of words, in which `./program` is this one and `ucr-run` and `mpiexec` are known.
    pub fn run(&self, line: &str) -> Finished {
        let tools = Path::new(UCR_RUN).parent().unwrap().display();
        // The pid namespace ends with `unshare`, and takes every rank with it.
        let mut command = Command::new("timeout");
        command.args(["--signal=KILL", LIMIT, "unshare"]);
        command.args([
            "--map-root-user",
            "--mount",
            "--net",
            "--pid",
            "--kill-child",
            "--mount-proc",
        ]);
        command.args(["sh", "-ec", HIDE_UCX]).arg(&self.prefix).arg("env").args(line.split(' '));
        command.current_dir(&self.directory).env_clear().envs([
            (
                "PATH",
                &*format!("{tools}:{}/bin:/usr/sbin:/usr/bin:/sbin:/bin", self.prefix.display()),
            ),
            ("HOME", "/dev/shm"),
            ("TMPDIR", "/dev/shm"),
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
        ]);
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Finished {
            status: output.status,
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.directory);
    }
}

/// The bytes that all ranks sent on some lanes. Every rank must have reported, and nothing else.
#[track_caller]
pub fn sent(run: &Finished, ranks: usize, lanes: &[&str]) -> u64 {
    assert!(run.status.success(), "{run}");
    assert_eq!(run.stderr.lines().count(), ranks, "{run}");
    assert!(run.stderr.lines().all(|line| line.starts_with("ucr: process ")), "{run}");
    let counters = run.stderr.split_whitespace().filter_map(|word| word.split_once('='));
    let chosen = counters.filter(|(lane, _)| lanes.contains(lane));
    chosen.map(|(_, bytes)| bytes.parse::<u64>().unwrap()).sum()
}
