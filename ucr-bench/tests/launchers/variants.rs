//! The less usual ways in which the real launchers start a job.

use ucr_testkit::in_cluster;

use crate::cluster::{output_of, reports_of};
use crate::{MIB, assert_ran, runs_on_two_nodes};

/// Hides the system's `libpmix` from the first node.
pub const WITHOUT_LIBPMIX: &str = r#"
library=$(realpath /usr/lib/*/libpmix.so.2); mkdir /tmp/lib; cp $library /tmp/lib/libpmix.so.2
mount --bind /dev/null $library
"#;

in_cluster! {
    fn mpiexec_may_offer_a_port_in_place_of_a_descriptor() {
        let launch = "$mpiexec -pmi-port -n 4 -ppn 2";
        // With pmi2 the ranks also inherit the variables of their daemon's own PMI server.
        runs_on_two_nodes("pmi", "", &format!("SLURM_MPI_TYPE=pmi2 salloc -Q -N2 --exclusive {launch}"));
        let [report] = reports_of(
            "unshare --uts sh -c 'hostname nameless; $mpiexec -pmi-port -n 2 $allreduce'",
        );
        assert_ran(&report, "pmi", 2, MIB, &["mm"]);
    }

    fn open_mpi_4_starts_a_job_with_its_embedded_pmix_or_the_systems() {
        let [on_two_nodes, debian, embedded] = reports_of(&format!(
            r#"salloc -Q -N2 --exclusive $mpirun4 -n 4 --map-by node --bind-to none $allreduce
            usr=$peers/hpcc/usr; lib=$(echo $usr/lib/*-linux-gnu)
            OPAL_PREFIX=$usr OPAL_LIBDIR=$lib/openmpi/lib LD_LIBRARY_PATH=$lib \
                OMPI_MCA_mca_base_component_path=$lib/openmpi/lib/openmpi3 \
                $usr/bin/orterun --mca plm isolated --oversubscribe -n 4 $allreduce
            {WITHOUT_LIBPMIX}
            $powerless $mpirun4 --mca plm isolated --oversubscribe -n 4 $allreduce"#
        ));
        assert_ran(&on_two_nodes, "pmix", 4, MIB, &["mm", "tcp"]);
        assert_ran(&debian, "pmix", 4, MIB, &["mm"]);
        assert_ran(&embedded, "pmix", 4, MIB, &["mm"]);
    }

    fn the_file_of_pals_makes_a_job() {
        // Slurm's plugin for Cray's MPI writes that file. Each rank gets only what PALS would set,
        // in a pid namespace that hides Slurm's daemon.
        let setup = r#"printf '%s\n' node05 node02 node05 node02 >/tmp/hosts
            as_pals='unset ${!SLURM@}; exec unshare --pid --fork "$@"'"#;
        let launch = r#"SLURM_HOSTFILE=/tmp/hosts srun --mpi=cray_shasta -m arbitrary -n4 bash -c "$as_pals" -"#;
        runs_on_two_nodes("pals", setup, launch);
    }

    fn a_heterogeneous_step_makes_one_job() {
        runs_on_two_nodes("slurm", r#"both() { srun -Q -w node04 -n2 "$@" : -w node03 -n2 "$@"; }"#, "both");
    }

    fn the_shell_of_an_interactive_step_is_no_rank_of_it() {
        let [none, pmi2, pmix, dropped, step, mpiexec, whole] = reports_of(
            r#"typed() {
                printf '%s\n' "$2 >>/run/slurm/out; exit" | script -qefc "$1" /dev/null >&2 || true
            }
            export UCR_JOIN_TIMEOUT=20s SHELL=/bin/bash
            shell='-w node01,node02 -n4 --pty bash --norc'
            for plugin in none pmi2 pmix; do typed "srun --mpi=$plugin $shell" '$allreduce'; done
            typed "srun $shell" 'env -i $PWD/ucr-bench allreduce $checked'
            typed "srun $shell" 'srun --overlap -N2 -n4 -m cyclic $allreduce'
            typed "srun --mpi=pmi2 $shell" '$mpiexec -launcher fork -hosts localhost -n 4 $allreduce'
            # A program that is the step's own task needs no input, so all of its ranks live.
            typed "srun -N1 -n4 --pty sh -c '\$allreduce >>/run/slurm/out; true'" :
            cat /run/slurm/out"#,
        );
        // Finding no launcher, the program starts two local ranks of its own.
        for report in [none, pmi2, pmix, dropped] {
            assert_ran(&report, "manual", 2, MIB, &["mm"]);
        }
        assert_ran(&step, "slurm", 4, MIB, &["mm", "tcp"]);
        assert_ran(&mpiexec, "pmi", 4, MIB, &["mm"]);
        assert_ran(&whole, "slurm", 4, MIB, &["mm"]);
    }

    fn every_launcher_says_which_rank_it_waits_for_and_then_takes_it() {
        let launches = [
            "$mpiexec",
            "$mpiexec -pmi-port",
            "salloc -Q -N2 --exclusive $mpirun --map-by node --bind-to none",
            "salloc -Q -N2 --exclusive $mpirun4 --map-by node --bind-to none",
            "srun -N2 -m cyclic",
            "srun -N2 -m cyclic --mpi=pmi2",
            "srun -N2 -m cyclic --mpi=pmix",
        ];
        let start = |(index, launch)| {
            format!("log=/run/slurm/said{index} {launch} -n 3 sh -c \"$rank\" </dev/null & jobs+=($!)\n")
        };
        let starts: String = launches.iter().enumerate().map(start).collect();
        let output = output_of(&format!(
            r#"rank='if [ ${{PMIX_RANK:-${{PMI_ID:-${{PMI_RANK:-$SLURM_PROCID}}}}}} = 1 ]; then
                until grep -qs "rank 0 is still waiting.* rank 1 did not come yet" $log &&
                    grep -q "rank 2 is still waiting" $log; do sleep 0.2; done
            fi; exec $allreduce -m 8:8 2>>$log'
            trap 'tail /run/slurm/said? >&2' EXIT
            {starts} for job in ${{jobs[@]}}; do wait $job; done"#
        ));
        assert_eq!(output.matches("\"results\"").count(), launches.len());
    }
}
