//! What an error advises under a real launcher is done, and works.

use ucr_testkit::in_cluster;

use crate::cluster::output_of;
use crate::variants::WITHOUT_LIBPMIX;

/// Each step is a command and what it has to print. Ranks write to a file, because a launcher that
/// ends a job may drop its last output.
#[track_caller]
fn assert_steps(setup: &str, steps: &[(&str, &[&str])]) {
    let step = |(command, _): &(&str, _)| {
        format!(": >$log; {command} </dev/null >&2 || true; cat $log; printf '\\36'\n")
    };
    let output = output_of(&format!(
        r#"export log=/run/slurm/log; logged=/run/slurm/logged
        printf '%s\n' '#!/bin/sh' '"$@" 2>&1 | cat >>$log' >$logged; chmod +x $logged
        bench="$logged $allreduce -m 8:8" static="$logged $powerless $PWD/static-rank"
        {setup}
        {}"#,
        String::from_iter(steps.iter().map(step))
    ));
    for ((command, texts), said) in steps.iter().zip(output.split('\x1e')) {
        assert!(texts.iter().all(|text| said.contains(text)), "{command}: {said}");
    }
}

const RAN: &[&str] = &["\"results\""];

in_cluster! {
    fn a_static_program_joins_or_names_a_remedy_that_works() {
        let refused: &[&str] = &["statically linked", "set UCR_ROOT=host:port"];
        assert_steps("", &[
            ("$mpiexec -n 2 $static", &["joined by pmi"]),
            ("$mpiexec -pmi-port -n 2 $static", &["joined by pmi"]),
            ("srun -N2 $static", &["joined by slurm"]),
            ("$mpirun --oversubscribe -n 2 $static", refused),
            ("UCR_ROOT=node01:7000 $mpirun --oversubscribe -n 2 $static", &["joined by manual"]),
            ("srun --mpi=pmix -N2 $static", refused),
            ("UCR_ROOT=node02:7000 srun --mpi=pmix -w node[02-03] $static", &["joined by manual"]),
        ]);
    }

    fn a_missing_libpmix_has_two_remedies() {
        // A pid namespace hides the launcher's own copy, as a container does.
        let setup = format!(
            "{WITHOUT_LIBPMIX}
            launch=\"$mpirun --oversubscribe -n 2 env -u OMPI_LIBDIR_LOC -u LD_LIBRARY_PATH \
                unshare --pid --fork --mount-proc\""
        );
        assert_steps(&setup, &[
            ("$launch $bench", &["cannot be loaded", "LD_LIBRARY_PATH", "set UCR_ROOT=host:port"]),
            ("$launch env LD_LIBRARY_PATH=/tmp/lib $bench", &["\"pmix\""]),
            ("UCR_ROOT=node01:7000 $launch $bench", RAN),
        ]);
    }

    fn a_pmix_server_that_stands_still_is_named_in_time() {
        let setup = r#"frozen='kill -STOP $PPID; timeout -s KILL 30 "$@"; kill -CONT $PPID'"#;
        let command = r#"UCR_JOIN_TIMEOUT=1s $mpirun -n 1 sh -c "$frozen" - $bench"#;
        assert_steps(setup, &[(command, &["PMIx server does not answer"])]);
    }

    fn a_channel_that_a_wrapper_has_cut_is_replaced() {
        let setup = r#"closed='for fd in {3..50}; do eval "exec $fd>&-"; done; exec "$@"'
            wrong_port='exec env PMI_PORT=127.0.0.1:1 "$@"'"#;
        assert_steps(setup, &[
            (r#"$mpiexec -n 2 bash -c "$closed" - $bench"#, &["did not inherit", "-pmi-port"]),
            (r#"$mpiexec -pmi-port -n 2 bash -c "$closed" - $bench"#, RAN),
            (r#"UCR_ROOT=node01:7000 $mpiexec -n 2 bash -c "$closed" - $bench"#, RAN),
            (r#"$mpiexec -pmi-port -n 2 sh -c "$wrong_port" - $bench"#, &["PMI_PORT=", "set UCR_SIZE"]),
            (r#"UCR_SIZE=2 UCR_ROOT=node01:7000 $mpiexec -pmi-port -n 2 sh -c "$wrong_port" - $bench"#, RAN),
            ("$mpiexec -n 1 env -i log=$log $bench", &["were dropped", "UCR_RANK=0 and UCR_SIZE=1"]),
            ("$mpiexec -n 1 env -i log=$log UCR_RANK=0 UCR_SIZE=1 $logged ./ucr-info -e --json", &["\"manual\""]),
        ]);
    }
}
