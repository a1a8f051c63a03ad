//! The binaries under the real launchers. `.ci/launchers` runs these.

mod check;
mod cluster;
mod pods;
mod remedies;
mod variants;

use cluster::{output_of, reports_of};
use serde_json::Value;
use ucr_testkit::in_cluster;

const MIB: u64 = 1 << 20;

/// Checks a run of `ucr-bench -c`: who launched it, how far it got, and which lanes rank 0 used.
#[track_caller]
fn assert_ran(report: &Value, launcher: &str, ranks: u64, largest: u64, lanes: &[&str]) {
    assert_eq!((&report["launcher"], &report["ranks"]), (&launcher.into(), &ranks.into()));
    let results = report["results"].as_array().unwrap();
    assert!(results.iter().all(|row| row["validated"] == true));
    assert_eq!(results.last().unwrap()["size"], largest);
    for lane in ["mm", "tcp"] {
        assert_eq!(report["traffic"][lane]["sent"] != 0, lanes.contains(&lane), "{lane}");
    }
}

/// Checks that `ucr-info -e` found `nodes`, with mm inside each and tcp between them.
#[track_caller]
fn assert_surveyed(report: &Value, nodes: u64) {
    assert_eq!(report["endpoints"]["nodes"], nodes);
    let groups = report["endpoints"]["groups"].as_array().unwrap();
    assert_eq!(groups.len(), if nodes == 1 { 1 } else { 2 });
    for group in groups {
        assert_eq!(group["message"], if group["same_node"] == true { "mm" } else { "tcp" });
    }
}

/// `launch` starts four ranks, two on each of two nodes.
#[track_caller]
fn runs_on_two_nodes(launcher: &str, setup: &str, launch: &str) {
    let [bench, survey] = reports_of(&format!("{setup}\n{launch} $allreduce\n{launch} $survey"));
    assert_ran(&bench, launcher, 4, MIB, &["mm", "tcp"]);
    assert_surveyed(&survey, 2);
}

in_cluster! {
    fn mpiexec_starts_a_job() {
        runs_on_two_nodes("pmi", "", "salloc -Q -N2 --exclusive $mpiexec -n 4 -ppn 2");
    }

    fn mpirun_starts_a_job() {
        let launch = "salloc -Q -N2 --exclusive $mpirun -n 4 --map-by node --bind-to none";
        runs_on_two_nodes("pmix", "", launch);
    }

    fn srun_starts_a_job_with_each_plugin() {
        for (plugin, launcher) in [("none", "slurm"), ("pmi2", "pmi"), ("pmix", "pmix")] {
            runs_on_two_nodes(launcher, "", &format!("srun --mpi={plugin} -N2 -n4 -m cyclic"));
        }
    }

    fn a_step_may_use_two_nodes_of_eight() {
        for (nodes, plugin, launcher) in [("01,04", "pmi2", "pmi"), ("03,07", "none", "slurm")] {
            let step = format!("srun --mpi={plugin} -w node[{nodes}] -N2 -n4 -m cyclic");
            runs_on_two_nodes(launcher, "", &format!("salloc -Q -N8 --exclusive {step}"));
        }
    }

    fn a_hostfile_may_name_two_nodes_of_eight() {
        for nodes in ["node01 node04", "node03 node07"] {
            let setup = format!("printf '%s slots=2\\n' {nodes} >/tmp/hosts");
            let launch = "salloc -Q -N8 --exclusive $mpirun --hostfile /tmp/hosts --bind-to none -n 4";
            runs_on_two_nodes("pmix", &setup, launch);
        }
    }

    fn rank_zero_need_not_be_on_the_first_node() {
        let setup = "printf '%s\\n' node05 node02 node05 node02 >/tmp/hosts";
        runs_on_two_nodes("slurm", setup, "SLURM_HOSTFILE=/tmp/hosts srun -m arbitrary -n4");
    }

    fn two_steps_run_at_once_on_the_same_nodes() {
        // The first step's rank 0 is listening all through the second step.
        let [first, second] = reports_of(
            r#"salloc -Q -N2 --exclusive bash -ec '
            srun --overlap -N2 -n2 sh -c "
                [ \$SLURM_PROCID = 1 ] && until [ -e /run/slurm/go ]; do sleep 0.1; done
                touch /run/slurm/started; exec $allreduce" >/tmp/first &
            until [ -e /run/slurm/started ]; do sleep 0.1; done
            srun --overlap -N2 -n4 -m cyclic $allreduce >/tmp/second
            touch /run/slurm/go; wait $!; cat /tmp/first /tmp/second'"#,
        );
        assert_ran(&first, "slurm", 2, MIB, &["tcp"]);
        assert_ran(&second, "slurm", 4, MIB, &["mm", "tcp"]);
    }

    fn an_outer_launch_of_one_does_not_split_the_job() {
        let inner = "srun --overlap -N2 -n4 -m cyclic";
        for outer in ["$mpirun -n 1", "$mpiexec -n 1", "env RANK=0 WORLD_SIZE=1"] {
            let [report] = reports_of(&format!(
                "salloc -Q -N2 --exclusive bash -c '{outer} {inner} $allreduce'"
            ));
            assert_ran(&report, "slurm", 4, MIB, &["mm", "tcp"]);
        }
        let [report] = reports_of("$mpirun -n 1 $mpiexec -n 4 $allreduce");
        assert_ran(&report, "pmi", 4, MIB, &["mm"]);
    }

    fn an_inner_launch_of_one_is_not_part_of_the_step_around_it() {
        let reports: [_; 2] = reports_of(
            r#"srun -N2 -n2 sh -c "$mpiexec -launcher fork -hosts localhost -n 1 $survey \
                >/run/slurm/report\$SLURM_PROCID"; cat /run/slurm/report?"#,
        );
        assert!(reports.iter().all(|report| report["endpoints"]["ranks"] == 1));
    }

    fn a_rank_whose_variables_were_dropped_does_not_run_alone() {
        let output = output_of(
            r#"! $mpiexec -n 2 env -i ./ucr-bench latency 2>&1
            ! srun -N1 -n2 sh -c 'env -i ./ucr-bench latency || exit' 2>&1"#,
        );
        assert_eq!(output.matches("variables were dropped").count(), 4);
    }

    fn a_batch_script_without_srun_is_not_a_job_of_its_allocation() {
        // Finding no launcher, the program starts two local ranks of its own.
        let [report] = reports_of(
            r#"sbatch -Q -W -w node01 -N2 -n4 -o /tmp/out --wrap "$allreduce" >&2; cat /tmp/out"#,
        );
        assert_ran(&report, "manual", 2, MIB, &["mm"]);
    }

    fn ranks_in_rootless_apptainer_containers_share_memory() {
        let [by_mpirun, by_mpiexec, by_srun, survey] = reports_of(
            r#"mkdir /tmp/peers; mount --bind "$peers" /tmp/peers
            mkdir -p /tmp/image/{usr,etc,opt,proc,sys,dev,tmp,var/tmp,mnt,home}
            cp ucr-bench ucr-info /tmp/image/opt; cd /tmp; export HOME=/tmp
            for name in bin lib lib64 sbin; do ln -s usr/$name image/$name; done
            touch image/etc/{passwd,group,hosts,resolv.conf,localtime}
            user='setpriv --reuid 65534 --regid 65534 --clear-groups'
            contain='peers/apptainer/bin/apptainer -s exec --no-home -B /usr ./image'
            bench="/opt/ucr-bench allreduce $checked"
            export OPAL_PREFIX=/tmp/peers/ompi PRTE_PREFIX=/tmp/peers/ompi PMIX_PREFIX=/tmp/peers/ompi
            $user peers/ompi/bin/mpirun --oversubscribe -n 4 $contain $bench
            unset OPAL_PREFIX PRTE_PREFIX PMIX_PREFIX
            $mpiexec -n 4 $user $contain $bench
            srun -w node01 -N1 -n4 $user $contain $bench
            srun -w node01 -N1 -n4 --mpi=pmi2 $user $contain /opt/ucr-info -e --json"#,
        );
        for (report, launcher) in [(by_mpirun, "pmix"), (by_mpiexec, "pmi"), (by_srun, "slurm")] {
            assert_ran(&report, launcher, 4, MIB, &["mm"]);
            assert_eq!(report["traffic"]["cma"]["sent"], 0);
        }
        assert_surveyed(&survey, 1);
        let refusals = survey["endpoints"]["refusals"].as_array().unwrap();
        let [cma] = Vec::from_iter(refusals.iter().filter(|it| it["lane"] == "cma"))[..] else {
            panic!("cma is not refused exactly once")
        };
        assert_eq!(cma["pairs"], 6);
        assert!(cma["reason"].as_str().unwrap().contains("user namespace"));
    }

    fn sixty_four_ranks_share_the_cores() {
        let [report] = reports_of(
            "$mpiexec -n 64 $powerless ./ucr-bench alltoall $checked --sizes 1,256,1k,32k",
        );
        assert_ran(&report, "pmi", 64, 32 << 10, &["mm"]);
    }

    fn every_launcher_names_a_missing_rank() {
        let launches =
            ["$mpiexec", "$mpirun --oversubscribe", "srun -K", "srun -K --mpi=pmi2", "srun -K --mpi=pmix"];
        // Ranks write to a file, because a launcher that ends a job may drop its last output.
        let start = |(index, launch)| {
            format!("{launch} -n 3 sh -c \"$rank 2>>/run/slurm/said{index}\" >&2 &\n")
        };
        let starts: String = launches.iter().enumerate().map(start).collect();
        let output = output_of(&format!(
            r#"export UCR_JOIN_TIMEOUT=6s
            rank='[ ${{PMIX_RANK:-${{PMI_RANK:-$SLURM_PROCID}}}} = 1 ] && exec sleep 60; exec $allreduce'
            {starts} wait; cd /run/slurm; tail said? >&2; grep -l 'to join: rank 1 did not' said?"#
        ));
        assert_eq!(output.lines().count(), launches.len());
    }

    fn a_launcher_without_its_channel_is_an_error_whose_remedy_works() {
        let output = output_of(
            r#"cut_pmi='eval "exec $PMI_FD>&-"; exec $allreduce'
            cut_pmix='unset ${!PMIX_SERVER_URI*} PMIX_SERVER_TMPDIR PMIX_SYSTEM_TMPDIR; exec $allreduce'
            ! srun --mpi=pmi2 -N1 -n2 bash -c "$cut_pmi" 2>&1
            ! srun --mpi=pmix -N1 -n2 bash -c "$cut_pmix" 2>&1
            UCR_ROOT=node02:7000 srun --mpi=pmi2 -w node[02-03] -n2 bash -c "$cut_pmi""#,
        );
        for text in ["did not inherit that descriptor", "PMIx_Init failed", "\"manual\""] {
            assert!(output.contains(text), "{text}");
        }
        assert_eq!(output.matches("\"results\"").count(), 1);
    }
}
