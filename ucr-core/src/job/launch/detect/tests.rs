//! Which launcher a set of variables stands for.

use super::*;

const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=4 \
    SLURM_STEP_NODELIST=n[3-4] SLURM_NODELIST=n[1-8] SLURM_NODEID=0 SLURM_LOCALID=0";
const PMI: &str = "PMI_RANK=2 PMI_SIZE=3 PMI_FD=9";
const PMIX: &str = "PMIX_RANK=2 PMIX_NAMESPACE=x";
const TORCH: &str = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=a";

fn under(variables: &[&str]) -> Result<Launch> {
    let words = variables.iter().flat_map(|text| text.split_whitespace());
    let pairs: Vec<_> = words.map(|word| word.split_once('=').unwrap()).collect();
    let mut settings = pairs.iter().filter(|(name, _)| name.starts_with("UCR_"));
    let config = settings.try_fold(Config::default(), |it, pair| it.set(pair.0, pair.1))?;
    let lookup = |name: &str| pairs.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
    detect(&config, Env(&lookup), &Vec::new)
}

#[test]
fn the_innermost_launcher_wins() {
    let cases: [(&[&str], _); 16] = [
        (&[], Launcher::None),
        (&["SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0"], Launcher::None),
        (&["SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1"], Launcher::None),
        (&["SLURM_STEP_ID=-5 SLURM_PROCID=0"], Launcher::None),
        (&[STEP], Launcher::Slurm),
        (&[STEP, "PMI_RANK=1 PMI_SIZE=4 PMI_LOCAL_RANK=1"], Launcher::Slurm),
        (&[STEP, "PALS_RANKID=1 PALS_APINFO=/none PMI_RANK=1"], Launcher::Slurm),
        (&["PALS_RANKID=2 PALS_APINFO=/none PMI_RANK=2 PMI_SIZE=3", PMIX], Launcher::Pmix),
        (&["FLUX_TASK_RANK=2 FLUX_JOB_SIZE=3 PALS_RANKID=2 PALS_APINFO=/none", PMI], Launcher::Pmi),
        (&[STEP, "PMI_ID=2 PMI_PORT=a:1"], Launcher::Pmi),
        (&[STEP, PMIX], Launcher::Pmix),
        (&[STEP, PMIX, PMI], Launcher::Pmi),
        (&[STEP, PMIX, PMI, "OMPI_COMM_WORLD_RANK=2"], Launcher::Pmix),
        (&[STEP, TORCH], Launcher::Torchrun),
        (&[STEP, PMI, TORCH, "TORCHELASTIC_RUN_ID=none"], Launcher::Torchrun),
        (&[STEP, PMI, TORCH, "UCR_RANK=0 UCR_SIZE=1"], Launcher::Manual),
    ];
    for (variables, launcher) in cases {
        assert_eq!(under(variables).unwrap().launcher, launcher, "{variables:?}");
    }
}

#[test]
fn a_step_meets_on_its_own_first_node() {
    for (node, listens) in [
        ("", true),
        ("SLURMD_NODENAME=n3 SLURM_NODEID=1", true),
        ("SLURMD_NODENAME=n4 SLURM_NODEID=0", false),
    ] {
        let place = Place::derived("slurm 7.0", Some("n3".to_owned()), listens)
            .served_by("the first task of the step's first node");
        let expected =
            Channel::Meeting(Membership { rank: 1, size: 4 }, place.of_launch(Some("7.0.".into())));
        assert_eq!(under(&[node, STEP]).unwrap().channel, expected, "{node}");
    }
}

#[test]
fn a_root_replaces_the_launchers_channel() {
    let launch = under(&["PMI_RANK=2 PMI_SIZE=3 UCR_ROOT=a:1"]).unwrap();
    let place = Place::given("a:1", false).unwrap();
    assert_eq!(launch.channel, Channel::Meeting(Membership { rank: 2, size: 3 }, place));
}

#[test]
fn half_a_launcher_is_an_error_that_names_the_variable() {
    for (variables, named) in [
        ("UCR_RANK=0", "UCR_SIZE is not"),
        ("UCR_SIZE=2", "UCR_RANK is not"),
        ("UCR_ROOT=a:1", "UCR_RANK is not"),
        ("UCR_RANK=0 UCR_SIZE=2", "UCR_ROOT is not"),
        ("UCR_RANK=2 UCR_SIZE=2 UCR_ROOT=a:1", "rank 2 is outside"),
        ("UCR_RANK=0 UCR_SIZE=9999999 UCR_ROOT=a:1", "1048576"),
        ("PMI_RANK=0 PMI_SIZE=2", "not PMI_FD"),
        ("PMI_RANK=x PMI_SIZE=2 PMI_FD=3", "PMI_RANK=\"x\""),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "not PMIX_NAMESPACE"),
        ("RANK=0 WORLD_SIZE=2", "not MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=$(JOB)-0", "is not a host name"),
        ("PMI_ID=0", "not PMI_PORT"),
        ("PMI_ID=0 UCR_ROOT=a:1", "Set UCR_SIZE"),
        ("SLURM_PROCID=3", "not SLURM_STEP_NUM_TASKS"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "not SLURM_STEP_NODELIST"),
    ] {
        let error = under(&[variables]).unwrap_err().to_string();
        assert!(error.contains(named), "{variables}: {error}");
    }
}
