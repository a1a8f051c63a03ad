//! The variables that each launcher sets, and what they say about the job.

use super::Launcher;
use crate::error::Result;
use crate::job::card::job_error;

/// Slurm numbers its batch, extern and interactive steps from here, which some versions print as
/// negative. Each is one process.
const FIRST_SPECIAL_STEP: i64 = 0xffff_fff0;
/// The process that starts a Flux job's tasks on each node.
pub const FLUX_SHELL: &str = "flux-shell";

/// How one launcher describes a rank.
#[derive(Debug, PartialEq)]
pub struct Convention {
    pub name: &'static str,
    /// `None` if ucr knows no channel of this launcher's.
    pub launcher: Option<Launcher>,
    /// The variable that leads to the other ranks, if the launcher does not always set it. Else empty.
    pub needs: &'static str,
    /// The variable that holds the port which goes with `needs`.
    pub port: Option<&'static str>,
    pub rank: &'static str,
    /// The number that the launcher gives to its first rank.
    pub first_rank: usize,
    pub size: Option<&'static str>,
    /// Variables that together tell one launch from others. The first must be set.
    pub id: &'static [&'static str],
    /// The variables besides the rank and the size by which the launcher shows.
    marks: &'static [&'static str],
    /// The names of the processes that start ranks, cut to the 15 bytes that the kernel keeps.
    pub daemons: &'static [&'static str],
}

impl Convention {
    const fn new(name: &'static str, rank: &'static str, size: Option<&'static str>) -> Self {
        Self {
            name,
            launcher: None,
            needs: "",
            port: None,
            rank,
            first_rank: 0,
            size,
            id: &[],
            marks: &[],
            daemons: &[],
        }
    }

    const fn with_id(self, id: &'static [&'static str]) -> Self {
        Self { id, ..self }
    }

    const fn marked_by(self, marks: &'static [&'static str]) -> Self {
        Self { marks, ..self }
    }

    const fn started_by(self, daemons: &'static [&'static str]) -> Self {
        Self { daemons, ..self }
    }

    const fn joined_as(self, launcher: Launcher) -> Self {
        Self { launcher: Some(launcher), ..self }
    }

    const fn coordinated_at(self, host: &'static str, port: Option<&'static str>) -> Self {
        Self { needs: host, port, ..self.joined_as(Launcher::Kubeflow) }
    }
}

const TORCHRUN: Convention = Convention::new("torchrun", "RANK", Some("WORLD_SIZE"))
    .joined_as(Launcher::Torchrun)
    .marked_by(&["TORCHELASTIC_RUN_ID"])
    .started_by(&["torchrun", "pt_elastic"]);
const TORCH_STYLE: Convention = Convention::new("a torch-style script", "RANK", Some("WORLD_SIZE"))
    .joined_as(Launcher::Torchrun);
pub const OPEN_MPI: Convention =
    Convention::new("Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", Some("OMPI_COMM_WORLD_SIZE"))
        .joined_as(Launcher::Pmix)
        .with_id(&["PMIX_NAMESPACE"])
        .marked_by(&["PMIX_RANK", "PMIX_NAMESPACE"])
        .started_by(&["prterun", "prted", "orted", "orterun"]);
pub const PMI: Convention = Convention::new("a PMI launcher", "PMI_RANK", Some("PMI_SIZE"))
    .joined_as(Launcher::Pmi)
    .with_id(&["PMI_JOBID"])
    .marked_by(&["PMI_FD"])
    .started_by(&["hydra_pmi_proxy"]);
pub const PMI_PORT: Convention = Convention::new("mpiexec -pmi-port", "PMI_ID", None)
    .joined_as(Launcher::Pmi)
    .started_by(PMI.daemons);
const PMIX: Convention = Convention::new("a PMIx launcher", "PMIX_RANK", None)
    .joined_as(Launcher::Pmix)
    .marked_by(&["PMIX_NAMESPACE"])
    .started_by(OPEN_MPI.daemons);
const SLURM_PMIX: Convention =
    Convention { launcher: Some(Launcher::Pmix), rank: "PMIX_RANK", ..SLURM }.marked_by(&[
        "PMIX_NAMESPACE",
        "SLURM_PROCID",
        "SLURM_STEP_ID",
    ]);
const SLURM: Convention = Convention::new("srun", "SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS"))
    .joined_as(Launcher::Slurm)
    .with_id(&["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"])
    .marked_by(&["SLURM_STEP_ID"])
    .started_by(&["slurmstepd"]);

const PALS: Convention = Convention {
    needs: "PALS_APINFO",
    ..Convention::new("PALS", "PALS_RANKID", None).joined_as(Launcher::Pals)
};
const KUBEFLOW: Convention = Convention::new("Kubeflow", "PET_NODE_RANK", Some("PET_NNODES"))
    .coordinated_at("PET_MASTER_ADDR", Some("PET_MASTER_PORT"));
const JAX: Convention =
    Convention::new("a JAX launcher", "JAX_PROCESS_ID", Some("JAX_NUM_PROCESSES"))
        .coordinated_at("JAX_COORDINATOR_ADDRESS", None);
const INDEXED_JOB: Convention =
    Convention::new("an indexed Kubernetes job", "JOB_COMPLETION_INDEX", None);

/// Launchers that offer no channel, and at most say where rank 0 is. One is recognized only if its
/// rank variable is set as well as its size, because scripts export a size before they start anything.
const WITHOUT_CHANNEL: &[Convention] = &[
    Convention::new("Horovod", "HOROVOD_RANK", Some("HOROVOD_SIZE")),
    Convention::new("MVAPICH", "MV2_COMM_WORLD_RANK", Some("MV2_COMM_WORLD_SIZE")),
    Convention::new("mpirun_rsh", "MPIRUN_RANK", Some("MPIRUN_NPROCS")).with_id(&["MPIRUN_ID"]),
    Convention::new("Flux", "FLUX_TASK_RANK", Some("FLUX_JOB_SIZE")).with_id(&["FLUX_JOB_ID"]),
    Convention::new("jsrun", "JSM_NAMESPACE_RANK", Some("JSM_NAMESPACE_SIZE")),
    Convention::new("POE", "MP_CHILD", Some("MP_PROCS")),
    JAX,
    Convention::new("Kubeflow's JAXJob", "PROCESS_ID", Some("NUM_PROCESSES"))
        .coordinated_at("COORDINATOR_ADDRESS", Some("COORDINATOR_PORT")),
    KUBEFLOW,
    Convention::new("Paddle", "PADDLE_TRAINER_ID", Some("PADDLE_TRAINERS_NUM")),
    Convention::new("AWS Batch", "AWS_BATCH_JOB_NODE_INDEX", Some("AWS_BATCH_JOB_NUM_NODES")),
    Convention::new("aprun", "ALPS_APP_PE", None),
    Convention::new("a TensorFlow cluster", "TF_CONFIG", None),
];

/// Tools whose first task has the same number as the batch script that starts them, so only the
/// later tasks can be recognized. With `UCR_SIZE` set, the first is taken for a task as well.
const TASK_STARTERS: &[Convention] = &[
    Convention::new("pbsdsh", "PBS_VNODENUM", None),
    Convention::new("pbsdsh", "PBS_NODENUM", None),
    Convention { first_rank: 1, ..Convention::new("blaunch", "LSF_PM_TASKID", None) },
];

/// Lightning, for one, gives the processes that it starts a size and a local rank but no rank.
const TORCH_WITHOUT_RANK: Convention = Convention { launcher: None, ..TORCH_STYLE };

/// An elastic PyTorchJob leaves it to torchrun to number its pods.
const KUBEFLOW_WITHOUT_RANK: Convention = Convention { launcher: None, ..KUBEFLOW };

/// Whether a process of this name starts a launcher's ranks.
pub fn is_daemon(name: &str) -> bool {
    name == FLUX_SHELL
        || [TORCHRUN, OPEN_MPI, PMI, SLURM].iter().any(|it| it.daemons.contains(&name))
}

pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A process's variables. An empty one counts as unset.
#[derive(Clone, Copy)]
pub struct Env<'a>(pub Lookup<'a>);

impl Env<'_> {
    pub fn get(&self, name: &str) -> Option<String> {
        (self.0)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    pub fn any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.get(name).is_some())
    }

    pub fn text(&self, name: &str) -> Result<String> {
        self.get(name).ok_or_else(|| {
            job_error(format!(
                "a launcher's variables are set, but not {name}. If sudo or a container has \
                 dropped it, let it through"
            ))
        })
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Result<T> {
        let text = self.text(name)?;
        text.parse().map_err(|_| job_error(format!("{name}={text:?} is not a valid number")))
    }

    pub fn is_in_pod(&self) -> bool {
        self.any(&["KUBERNETES_SERVICE_HOST"])
    }

    /// How the launcher's ranks join, if they can without settings.
    pub fn launcher(&self, convention: &Convention) -> Option<Launcher> {
        convention.launcher.filter(|_| convention.needs.is_empty() || self.any(&[convention.needs]))
    }

    /// The settings with which the launcher's ranks meet without its help, for a message.
    pub fn settings_to_meet(&self, convention: &Convention) -> String {
        let numbers = if self.number::<usize>(convention.rank).is_err() {
            "UCR_RANK, UCR_SIZE and "
        } else if self.size(convention).is_none() {
            "UCR_SIZE to the number of ranks, and "
        } else {
            ""
        };
        format!("{numbers}UCR_ROOT=host:port (rank 0's host) on every rank")
    }

    /// The number of ranks, if the launcher says.
    pub fn size(&self, convention: &Convention) -> Option<usize> {
        self.number(convention.size?).ok()
    }

    /// What tells the launch from others, if the launcher says.
    pub fn id(&self, convention: &Convention) -> Option<String> {
        self.get(convention.id.first()?)?;
        let parts = convention.id.iter().map(|name| self.get(name).unwrap_or_default());
        Some(Vec::from_iter(parts).join("."))
    }

    /// The launcher's rank and size as they are set, for a message.
    pub fn quote(&self, convention: &Convention) -> String {
        let names = [convention.rank].into_iter().chain(convention.size);
        let set = names.filter_map(|name| Some(format!("{name}={}", self.get(name)?)));
        format!("{} ({})", convention.name, Vec::from_iter(set).join(" "))
    }

    /// The remedy where one of two launchers has started the other, for a message.
    pub fn unset_outer(&self, launchers: [&Convention; 2]) -> String {
        let [one, other] = launchers.map(|it| {
            let names = [it.rank].into_iter().chain(it.size).chain(it.marks.iter().copied());
            Vec::from_iter(names.filter(|name| self.any(&[name]))).join(" ")
        });
        format!("Unset the outer one's variables, by `unset {one}` or `unset {other}`")
    }

    /// The step, as `job.step`, whose PMIx server this process has been given.
    pub fn slurm_pmix_step(&self) -> Option<String> {
        Some(self.get("PMIX_NAMESPACE")?.strip_prefix("slurm.pmix.")?.to_owned())
    }

    /// Every launcher whose variables are set, in the order in which they usually nest, innermost
    /// first. torchrun runs under any other. `mpirun` and `mpiexec` start their daemons with
    /// `srun`, which may add PMI or PMIx of its own.
    pub fn visible_launchers(&self) -> Vec<&'static Convention> {
        let in_step = match self.number("SLURM_STEP_ID") {
            Ok(step) => (0..FIRST_SPECIAL_STEP).contains(&step),
            Err(_) => {
                self.any(&["SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"])
                    || self.number::<usize>("SLURM_PROCID").is_ok_and(|rank| rank > 0)
            }
        };
        // Cray's PMI sets these variables for a protocol of its own, under Slurm and PALS.
        let is_cray_pmi = !self.any(&["PMI_FD"])
            && (self.any(&["PALS_RANKID"])
                || in_step && self.any(&["PMI_LOCAL_RANK", "PMI_SHARED_SECRET"]));
        let has_pmi = self.any(&["PMI_RANK", "PMI_SIZE", "PMI_FD"]);
        let is_elastic = self.any(&["TORCHELASTIC_RUN_ID"]);
        let has_open_mpi = self.any(&["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"]);
        // A step inside another inherits the outer one's server, unless it has its own.
        let pmix_step = self.slurm_pmix_step().filter(|_| in_step);
        let is_own_step =
            |step: &str| step.rsplit('.').next() == self.get("SLURM_STEP_ID").as_deref();
        let has_other_pmix =
            self.any(&["PMIX_RANK", "PMIX_NAMESPACE"]) && !has_open_mpi && pmix_step.is_none();
        let has_world = self.any(&["WORLD_SIZE"]) && !is_elastic;
        let known = [
            (&TORCHRUN, is_elastic),
            (&OPEN_MPI, has_open_mpi),
            (&PMI_PORT, self.any(&[PMI_PORT.rank])),
            (&PMI, has_pmi && !is_cray_pmi),
            (&SLURM_PMIX, pmix_step.as_deref().is_some_and(is_own_step)),
            (&PMIX, has_other_pmix),
            (&TORCH_STYLE, has_world && self.any(&["RANK"])),
            (&SLURM, in_step),
            (&PALS, self.any(&[PALS.rank])),
        ];
        let without_channel = WITHOUT_CHANNEL
            .iter()
            .map(|it| (it, self.any(&[it.rank]) && it.size.is_none_or(|size| self.any(&[size]))));
        let task_starters = TASK_STARTERS
            .iter()
            .map(|it| (it, self.number::<usize>(it.rank).is_ok_and(|rank| rank > it.first_rank)));
        let lacks_rank = has_world && self.any(&["LOCAL_RANK"]) && !self.any(&["RANK"]);
        let lacks_pod_rank =
            self.is_in_pod() && self.any(&["PET_NNODES"]) && !self.any(&[KUBEFLOW.rank, "RANK"]);
        // Kubeflow runs its pods as an indexed job, and adds the size.
        let is_indexed = self.any(&[INDEXED_JOB.rank])
            && [KUBEFLOW, JAX].iter().all(|it| {
                self.get(it.rank) != self.get(INDEXED_JOB.rank) || self.size(it).is_none()
            });
        let all = known.into_iter().chain(without_channel).chain([(&INDEXED_JOB, is_indexed)]);
        let all = all.chain(task_starters);
        let all = all
            .chain([(&TORCH_WITHOUT_RANK, lacks_rank), (&KUBEFLOW_WITHOUT_RANK, lacks_pod_rank)]);
        all.filter_map(|(convention, shows)| shows.then_some(convention)).collect()
    }

    /// The tool whose first task this process may be.
    pub fn task_starter(&self) -> Option<&'static Convention> {
        TASK_STARTERS.iter().find(|it| self.any(&[it.rank]))
    }
}
