//! What `ucr-run` does to a command that is no MPI program.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Output};

fn ucr_run(variables: &[(&str, &str)], arguments: &[&str]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ucr-run"));
    command.env_clear().env("PATH", "/usr/bin:/bin").envs(variables.iter().copied());
    command.args(arguments).output().unwrap()
}

fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap()
}

#[test]
fn what_the_user_has_set_stays() {
    let variables = [("OMPI_MCA_pml", "ob1"), ("LD_PRELOAD", "libm.so.6")];
    let script = "echo $OMPI_MCA_pml $MPIR_CVAR_NOLOCAL $LD_PRELOAD; exit 3";
    let output = ucr_run(&variables, &["sh", "-c", script]);
    let line = text(&output.stdout);
    assert!(line.starts_with("ob1 1 libm.so.6:/") && line.contains("libucr_ucp.so"), "{line}");
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(3), ""));
}

#[test]
fn loading_the_library_does_nothing() {
    let script = "ls /proc/$$/fd; ls /proc/$$/task | wc -l; grep ^SigCgt /proc/self/status";
    let plain = Command::new("sh").args(["-c", script]).output().unwrap();
    let script = format!("grep -q libucr_ucp /proc/$$/maps || exit; {script}");
    let noisy = [("UCR_TLS", "nonsense"), ("UCX_TLS", "tcp")];
    let loaded = ucr_run(&noisy, &["--traffic", "sh", "-c", &script]);
    assert_eq!((text(&loaded.stdout), text(&loaded.stderr)), (text(&plain.stdout), ""));
}

#[test]
fn a_mistake_is_named() {
    for (arguments, code, cause) in [
        (&[][..], 125, "no command"),
        (&["--trafic", "true"], 125, "--trafic is not an option"),
        (&["--", "-absent"], 127, "cannot run -absent"),
        (&["--install"], 125, "--install takes one directory"),
        (&["--install", "/dev/null"], 125, "cannot write /dev/null/lib/ucr"),
    ] {
        let output = ucr_run(&[], arguments);
        assert_eq!(output.status.code(), Some(code));
        assert!(text(&output.stderr).contains(cause), "{output:?}");
    }
}

#[test]
fn a_synonym_counts_as_set() {
    let variables = [("MPICH_NO_LOCAL", "0"), ("OMPI_MCA_opal_common_ucx_tls", "rc")];
    let script = "echo ${MPIR_CVAR_NOLOCAL-unset} ${OMPI_MCA_pml_ucx_tls-unset} $OMPI_MCA_osc";
    assert_eq!(text(&ucr_run(&variables, &["sh", "-c", script]).stdout), "unset unset ucx,sm\n");
}

#[test]
fn a_second_ucr_run_changes_nothing() {
    let once = ucr_run(&[], &["--traffic", "env"]);
    let twice = ucr_run(&[], &["--traffic", env!("CARGO_BIN_EXE_ucr-run"), "env"]);
    assert!(text(&once.stdout).contains("LIBUCR_TRAFFIC=y"));
    assert_eq!(text(&once.stdout), text(&twice.stdout));
}

#[test]
fn an_installation_can_be_moved_and_uses_only_its_own_files() {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("prefix-{}", process::id()));
    let (first, moved) = (scratch.join("first"), scratch.join("moved"));
    // The second installation replaces the first.
    for _ in 0..2 {
        assert!(ucr_run(&[], &["--install", first.to_str().unwrap()]).status.success());
    }
    fs::rename(first, &moved).unwrap();
    let run = || Command::new(moved.join("bin/ucr-run")).args(["cat", "/proc/self/maps"]).output();

    let output = run().unwrap();
    let files = text(&output.stdout).split_whitespace().filter(|word| word.contains("/libuc"));
    let loaded: BTreeSet<_> = files.map(PathBuf::from).collect();
    let installed = fs::read_dir(moved.join("lib/ucr")).unwrap().map(|it| it.unwrap().path());
    assert!(loaded.contains(&moved.join("lib/ucr/libucp.so.0")), "{output:?}");
    assert_eq!((loaded, text(&output.stderr)), (installed.collect(), ""));

    fs::remove_file(moved.join("lib/ucr/libuct.so.0")).unwrap();
    let output = run().unwrap();
    assert_eq!(output.status.code(), Some(125));
    assert!(text(&output.stderr).contains("libuct.so.0 is missing"), "{output:?}");
    fs::remove_dir_all(scratch).unwrap();
}

#[test]
fn a_ucx_on_the_search_path_is_not_loaded() {
    let ucx = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("ucx-{}", process::id()));
    fs::create_dir_all(&ucx).unwrap();
    for name in ["libucp.so", "libucp.so.0", "libucs.so", "libucs.so.0", "libuct.so"] {
        fs::write(ucx.join(name), "The loader would stop at this file.").unwrap();
    }
    // This asks for the libraries by name, as a program that is linked with them does.
    let script = r#"LD_PRELOAD="$LD_PRELOAD libucp.so.0 libucs.so.0" exec true"#;
    let output = ucr_run(&[("LD_LIBRARY_PATH", ucx.to_str().unwrap())], &["sh", "-c", script]);
    // Of a file that it cannot preload, the loader only warns.
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    fs::remove_dir_all(ucx).unwrap();
}
