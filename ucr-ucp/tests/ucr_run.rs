//! What `ucr-run` does to a command that is no MPI program.

use std::process::{Command, Output};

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
    ] {
        let output = ucr_run(&[], arguments);
        assert_eq!(output.status.code(), Some(code));
        assert!(text(&output.stderr).contains(cause), "{output:?}");
    }
}
