//! What surrounds the data path: settings, launchers, and UCX's other libraries. `.ci/mpi` runs these.

#[allow(dead_code, reason = "the rig also serves tests that need more of it")]
#[path = "../mpi/rig.rs"]
mod rig;

use std::env;
use std::process::Command;

use rig::{Program, sent};
use ucr_testkit::Finished;

const MIB: u64 = 1 << 20;

fn ring(mpi: &str) -> Program {
    Program::build(mpi, "tests/drop_in/ring.c", "mpi")
}

/// Runs a shell script beside `config.c`. The rig splits at spaces, and the shell at tabs too.
fn configure(script: &str) -> Finished {
    let program = Program::build("ompi", "tests/drop_in/config.c", "ucp");
    program.run(&format!("ucr-run sh -c {}", script.replace(' ', "\t")))
}

/// What a script prints that runs without a complaint, on a network and a `/dev/shm` of its own.
fn in_namespaces(script: &str) -> String {
    let default = || env::home_dir().unwrap().join(".cache/ucr").into();
    let output = Command::new("timeout")
        .args("--signal=KILL 60s unshare -rmnp --kill-child --mount-proc sh -ec".split(' '))
        .arg(format!("mount -t tmpfs none /dev/shm\n{script}"))
        .env_clear()
        .env("peers", env::var_os("UCR_PEERS").unwrap_or_else(default))
        .envs([
            ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"),
            ("HOME", "/dev/shm"),
            ("TMPDIR", "/dev/shm"),
            ("run", env!("CARGO_BIN_EXE_ucr-run")),
            ("here", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/drop_in")),
        ])
        .output()
        .unwrap();
    // Open MPI sometimes loses a harmless race with the `ssh` that it has started.
    let quiet = String::from_utf8_lossy(&output.stderr).lines().all(|it| it.contains("setpgid"));
    assert!(output.status.success() && quiet, "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs tools/install-peers; .ci/mpi runs it"]
fn libucs_works_through_the_headers() {
    let run = Program::build("ompi", "tests/drop_in/libucs.c", "ucs").run("ucr-run ./program");
    assert!(run.status.success(), "{run}");
    assert!(run.stderr.contains("\"65536\" is not a port"), "{run}");
    assert!(run.stderr.ends_with(" WARN b.c:7: 1 2.5\n"), "{run}");
}

#[test]
#[ignore = "needs tools/install-peers; .ci/mpi runs it"]
fn each_source_of_settings_outranks_the_one_before() {
    let run = configure(
        r"printf '# mine\nUCX_NUM_EPS = 1\r\nUCX_NUM_PPN=1\n[Other]\nCPU\040model=X\nUCX_TLS=rc\n' >ucx.conf
        printf 'UCX_NUM_PPN=2\nUCX_MAX_RMA_RAILS=2\n' >own.conf
        export UCX_MAX_RMA_RAILS=3 UCX_MAX_RNDV_RAILS=3 APP_UCX_MAX_RNDV_RAILS=4 MPI_UCX_TLS=tcp
        APP_UCX_MAX_EAGER_RAILS=4 ./program MAX_EAGER_RAILS 5",
    );
    assert!(run.status.success() && run.stderr.is_empty(), "{run}");
    let lines: Vec<_> = run.stdout.lines().map(|it| it.strip_prefix("UCX_").unwrap()).collect();
    let expected = "TLS=all NUM_EPS=1 NUM_PPN=2 MAX_RMA_RAILS=3 MAX_RNDV_RAILS=4 MAX_EAGER_RAILS=5";
    assert!(expected.split(' ').all(|line| lines.contains(&line)), "{run}");
}

#[test]
#[ignore = "needs tools/install-peers; .ci/mpi runs it"]
fn a_bad_setting_gives_the_status_of_ucx_and_a_cause() {
    for (script, status, cause) in [
        ("./program SEG_SIZE big", -5, "SEG_SIZE=big from the program: it is not a size"),
        ("UCX_LOG_LEVEL=info ./program ABSENT y", -5, "no setting ABSENT"),
        ("UCX_TCP_PORT_RANGE=9-1 ./program", -5, "UCX_TCP_PORT_RANGE=9-1"),
        ("UCX_TLS=cuda ./program", -14, "UCX_TLS=cuda leaves no transport"),
    ] {
        let run = configure(script);
        assert!(run.stdout.ends_with(&format!("status {status}\n")), "{run}");
        assert!(run.stderr.contains(cause), "{run}");
    }
}

#[test]
#[ignore = "needs tools/install-peers; .ci/mpi runs it"]
fn a_warning_comes_once_and_goes_where_the_log_is() {
    let run = configure(
        "export UCX_TLS=rc,sm; UCX_LOG_LEVEL=Error ./program; UCX_LOG_LEVEL=warn ./program LOG_LEVEL fatal
        UCX_LOG_FILE=file:%e.%i.log ./program; echo logged: >&2; cat program.0.log >&2",
    );
    let lines: Vec<_> = run.stderr.lines().collect();
    assert!(matches!(lines[..], ["logged:", it] if it.contains("UCX_TLS=rc,sm: no RDMA")), "{run}");
}

#[test]
#[ignore = "needs tools/install-peers; .ci/mpi runs it"]
fn ranks_on_other_hosts_get_the_library_and_the_settings() {
    // Open MPI's daemons do not start with loopback alone.
    let output = in_namespaces(
        r#"ip link add name left type veth peer name right
        ip address add 10.0.0.1/24 dev left
        for link in lo left right; do ip link set dev $link up; done
        export UCX_TLS=a UCR_TLS=b
        rank='grep -q libucr_ucp /proc/self/maps && echo $UCX_TLS $UCR_TLS $LIBUCR_TRAFFIC'
        "$run" --traffic "$peers/ompi/bin/mpiexec" --allow-run-as-root --bind-to none \
            --prtemca plm_ssh_agent "$here/ssh" --host one,two -n 2 sh -c "$rank"
        "$run" --traffic "$peers/mpich/bin/mpiexec" -launcher ssh -launcher-exec "$here/ssh" \
            -localhost 127.0.0.1 -hosts one,two -n 2 sh -c "$rank""#,
    );
    assert_eq!(output, "a b y\n".repeat(4));
}

#[test]
#[ignore = "needs tools/install-peers; .ci/mpi runs it"]
fn a_container_gets_the_library_from_either_side() {
    let output = in_namespaces(
        r#"cd /dev/shm; mkdir -p image/usr image/etc image/proc image/sys image/dev image/tmp
        for name in bin lib lib64 sbin; do ln -s usr/$name image/$name; done
        contain="$peers/apptainer/bin/apptainer -s exec --userns --no-home --no-mount cwd,tmp -B /usr image"
        inside='grep -q libuct.so.0 /proc/self/maps && echo $OMPI_MCA_pml'
        "$run" $contain sh -c "$inside"
        "$run" --install image/opt >/dev/null
        $contain /opt/bin/ucr-run sh -c "$inside"
        "$run" $contain /opt/bin/ucr-run sh -c "$inside""#,
    );
    assert_eq!(output, "ucx\n".repeat(3));
}

#[test]
#[ignore = "needs tools/install-peers; .ci/mpi runs it"]
fn a_setting_of_ucx_chooses_the_lanes() {
    for mpi in ["ompi", "mpich"] {
        let run = ring(mpi).run("UCX_TLS=^sm ucr-run --traffic mpiexec -n 2 ./program");
        assert!(sent(&run, 2, &["tcp"]) >= 2 * MIB && sent(&run, 2, &["mm", "cma"]) == 0, "{run}");
    }
}

#[test]
#[ignore = "needs tools/install-peers; .ci/mpi runs it"]
fn open_mpi_goes_on_when_ucc_declines() {
    let (program, line) =
        (ring("ompi"), "OMPI_MCA_coll_ucc_enable=1 ucr-run mpiexec -n 2 ./program");
    let run = program.run(line);
    assert!(run.status.success() && run.stderr.lines().count() <= 2, "{run}");
    let logged = program.run(&format!("UCX_LOG_LEVEL=info {line}"));
    assert!(logged.stderr.contains("does not support UCC"), "{logged}");
}
