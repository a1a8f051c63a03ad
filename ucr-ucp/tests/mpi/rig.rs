//! Builds C programs against an installed MPI, and runs them where its UCX cannot be loaded.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{env, fs};

use ucr_testkit::Finished;

const UCR_RUN: &str = env!("CARGO_BIN_EXE_ucr-run");

/// Only a hang takes this long.
const LIMIT: &str = "60s";

/// A script for a new mount namespace, with the installation as `$0`.
pub const HIDE_UCX: &str = r#"
    for library in "$0"/lib/libuc[pstm].so.0; do mount --bind /dev/null "$library"; done
    mount -t tmpfs none "$0/lib/ucx"
    mount -t tmpfs none /dev/shm
"#;

/// A program, in a directory of its own.
pub struct Program {
    /// The installation that it is linked with.
    pub prefix: PathBuf,
    pub directory: PathBuf,
}

impl Program {
    /// `peer` names an installation of `tools/install-peers`. `source` is relative to the crate,
    /// and is a C file or a directory of them.
    pub fn build(peer: &str, source: &str, library: &str) -> Self {
        static BUILT: AtomicUsize = AtomicUsize::new(0);
        // Many tests run the same program, and compiling takes longer than most of them.
        static COMPILED: Mutex<BTreeMap<[String; 3], Vec<u8>>> = Mutex::new(BTreeMap::new());
        let peers = env::var_os("UCR_PEERS").map(PathBuf::from);
        let prefix =
            peers.unwrap_or_else(|| env::home_dir().unwrap().join(".cache/ucr")).join(peer);
        // Relaxed is enough for a number that only has to be unique.
        let name = format!("mpi-{}-{}", std::process::id(), BUILT.fetch_add(1, Ordering::Relaxed));
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::create_dir_all(&directory).unwrap();
        let path = directory.join("program");
        let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
        let image = compiled.entry([peer, source, library].map(String::from));
        fs::write(&path, image.or_insert_with(|| compile(&prefix, source, library, &path)))
            .unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
        Self { prefix, directory }
    }

    /// Runs a line of words without capabilities. In it, `./program` is this one, and `ucr-run`
    /// and `mpiexec` are known.
    pub fn run(&self, line: &str) -> Finished {
        let powerless = r#"exec setpriv --bounding-set -all --no-new-privs env "$@""#;
        finish(self.isolated(&["--map-root-user"], powerless).args(line.split(' ')))
    }

    /// A command that runs a script in new namespaces, and in any that `options` of `unshare` add.
    /// The script has the installation as `$0`, and a network with only loopback.
    pub fn isolated(&self, options: &[&str], script: &str) -> Command {
        // The pid namespace ends with `unshare`, and takes every rank with it.
        let mut command = Command::new("timeout");
        command.args(["--signal=KILL", LIMIT, "unshare"]).args(options);
        command.args(["--mount", "--net", "--pid", "--kill-child", "--mount-proc", "sh", "-ec"]);
        command.arg(format!("ip link set lo up{HIDE_UCX}{script}")).arg(&self.prefix);
        command.current_dir(&self.directory).env_clear().envs(self.variables());
        command
    }

    /// The whole environment of a job.
    pub fn variables(&self) -> [(&str, String); 7] {
        let (tools, mpi) = (Path::new(UCR_RUN).parent().unwrap().display(), self.prefix.display());
        [
            ("PATH", format!("{tools}:{mpi}/bin:/usr/sbin:/usr/bin:/sbin:/bin")),
            ("HOME", "/dev/shm".into()),
            ("TMPDIR", "/dev/shm".into()),
            ("OMPI_ALLOW_RUN_AS_ROOT", "1".into()),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1".into()),
            ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe".into()),
            // No job uses it, and it sleeps for a second in `MPI_Finalize`.
            ("OMPI_MCA_btl", "^ofi".into()),
        ]
    }
}

fn compile(prefix: &Path, source: &str, library: &str, output: &Path) -> Vec<u8> {
    let (source, at) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(source), prefix.display());
    let mut compiler = Command::new("cc");
    if let Ok(entries) = fs::read_dir(&source) {
        let files = entries.map(|entry| entry.unwrap().path());
        compiler.args(files.filter(|file| file.extension().is_some_and(|it| it == "c")));
    } else {
        compiler.arg(source);
    }
    compiler.args([format!("-I{at}/include"), format!("-L{at}/lib"), format!("-l{library}")]);
    compiler.arg(format!("-Wl,-rpath,{at}/lib,--allow-shlib-undefined"));
    compiler.args(["-O2", "-pthread", "-o"]).arg(output);
    assert!(compiler.status().unwrap().success(), "{compiler:?}");
    fs::read(output).unwrap()
}

/// Runs a command to its end.
pub fn finish(command: &mut Command) -> Finished {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Finished { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

impl Drop for Program {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.directory);
    }
}

/// The bytes that all ranks sent on some lanes. Every rank must have reported, and nothing else.
#[track_caller]
pub fn sent(run: &Finished, ranks: usize, lanes: &[&str]) -> u64 {
    traffic(run, ranks, lanes)[0]
}

/// The same for both directions: the bytes sent, and those received.
#[track_caller]
pub fn traffic(run: &Finished, ranks: usize, lanes: &[&str]) -> [u64; 2] {
    assert!(run.status.success(), "{run}");
    assert_eq!(run.stderr.lines().count(), ranks, "{run}");
    assert!(run.stderr.lines().all(|line| line.starts_with("ucr: process ")), "{run}");
    [0, 1].map(|way| {
        let lists = run.stderr.lines().map(|line| line.split("received:").nth(way).unwrap());
        let counters = lists.flat_map(str::split_whitespace).filter_map(|it| it.split_once('='));
        let chosen = counters.filter(|(lane, _)| lanes.contains(lane));
        chosen.map(|(_, bytes)| bytes.parse::<u64>().unwrap()).sum()
    })
}
