//! Reads the launchers' variables. A pure function of the settings and the environment.

use super::meeting::Place;
use super::{Channel, Launch, Launcher, MEET_INSTEAD, hostlist};
use crate::config::Config;
use crate::error::{Error, Result};
use crate::job::card::{Seat, job_error};

/// Slurm numbers its batch, extern and interactive steps from here, which some versions print as
/// negative. Each is one process.
const FIRST_SPECIAL_STEP: i64 = 0xffff_fff0;

pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

pub fn detect(config: &Config, lookup: Lookup<'_>) -> Result<Launch> {
    let env = Env(lookup);
    let launcher = env.innermost_launcher();
    let seat = match (config.rank, config.size) {
        (Some(rank), Some(size)) => Seat::new(rank, size, "UCR_RANK and UCR_SIZE")?,
        (Some(_), None) => return Err(incomplete("UCR_RANK", "UCR_SIZE")),
        (None, Some(_)) => return Err(incomplete("UCR_SIZE", "UCR_RANK")),
        (None, None) if config.root.is_some() => env.seat(launcher)?,
        (None, None) => return Ok(Launch { launcher, channel: env.channel(launcher)? }),
    };
    let channel = match &config.root {
        Some(root) => Channel::Meeting(seat, Place::given(root, seat.rank == 0)?),
        None if seat == Seat::ALONE => Channel::Alone,
        None => return Err(incomplete("UCR_RANK", "UCR_ROOT")),
    };
    Ok(Launch { launcher: Launcher::Manual, channel })
}

fn incomplete(set: &str, unset: &str) -> Error {
    job_error(format!(
        "{set} is set but {unset} is not; ranks started by hand each need UCR_RANK, UCR_SIZE and \
         UCR_ROOT=host:port"
    ))
}

struct Env<'a>(Lookup<'a>);

impl Env<'_> {
    fn get(&self, name: &str) -> Option<String> {
        (self.0)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.get(name).is_some())
    }

    fn text(&self, name: &str) -> Result<String> {
        self.get(name).ok_or_else(|| {
            job_error(format!(
                "a launcher's variables are set, but not {name}; let the launcher's whole \
                 environment through sudo or the container, or {MEET_INSTEAD}"
            ))
        })
    }

    fn number<T: std::str::FromStr>(&self, name: &str) -> Result<T> {
        let text = self.text(name)?;
        text.parse().map_err(|_| job_error(format!("{name}={text:?} is not a valid number")))
    }

    /// Launchers nest, and ranks inherit the outer ones' variables. torchrun runs under any other.
    /// `mpirun` and `mpiexec` start their daemons with `srun`, which may add PMI or PMIx of its own.
    fn innermost_launcher(&self) -> Launcher {
        let in_step = match self.number("SLURM_STEP_ID") {
            Ok(step) => (0..FIRST_SPECIAL_STEP).contains(&step),
            Err(_) => {
                self.any(&["SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"])
                    || self.number::<usize>("SLURM_PROCID").is_ok_and(|rank| rank > 0)
            }
        };
        // Slurm's cray_shasta plugin sets PMI's variables for a protocol of its own.
        let shasta =
            in_step && self.any(&["PMI_LOCAL_RANK", "PMI_SHARED_SECRET"]) && !self.any(&["PMI_FD"]);
        if self.any(&["TORCHELASTIC_RUN_ID"]) {
            Launcher::Torchrun
        } else if self.any(&["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"]) {
            Launcher::Pmix
        } else if self.any(&["PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_PORT"]) && !shasta {
            Launcher::Pmi
        } else if self.any(&["PMIX_RANK", "PMIX_NAMESPACE"]) {
            Launcher::Pmix
        } else if self.any(&["RANK"]) && self.any(&["WORLD_SIZE"]) {
            Launcher::Torchrun
        } else if in_step {
            Launcher::Slurm
        } else {
            Launcher::None
        }
    }

    fn seat(&self, launcher: Launcher) -> Result<Seat> {
        let (rank, size) = match launcher {
            Launcher::Torchrun => ("RANK", "WORLD_SIZE"),
            Launcher::Pmi => ("PMI_RANK", "PMI_SIZE"),
            Launcher::Pmix if self.any(&["OMPI_COMM_WORLD_RANK"]) => {
                ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
            }
            Launcher::Pmix | Launcher::Slurm => ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
            _ => return Err(incomplete("UCR_ROOT", "UCR_RANK")),
        };
        Seat::new(self.number(rank)?, self.number(size)?, &format!("{rank} and {size}"))
    }

    fn channel(&self, launcher: Launcher) -> Result<Channel> {
        match launcher {
            Launcher::Pmi => {
                let descriptor = self.number("PMI_FD")?;
                Ok(Channel::Pmi(self.seat(launcher)?, descriptor))
            }
            Launcher::Pmix => {
                self.text("PMIX_NAMESPACE")?;
                Ok(Channel::Pmix { rank: self.number("PMIX_RANK")? })
            }
            Launcher::Slurm | Launcher::Torchrun => Ok(match self.seat(launcher)? {
                Seat::ALONE => Channel::Alone,
                seat if launcher == Launcher::Slurm => Channel::Meeting(seat, self.slurm_place()?),
                seat => Channel::Meeting(seat, self.torch_place(seat)?),
            }),
            _ => {
                if self.any(&["SUDO_COMMAND"]) {
                    tracing::warn!(
                        "running as a job of one under sudo, which drops a launcher's variables \
                         unless it is given -E"
                    );
                }
                Ok(Channel::Alone)
            }
        }
    }

    /// The first task on the step's first node listens. With `-m arbitrary` that is not rank 0.
    fn slurm_place(&self) -> Result<Place> {
        let list = self.text("SLURM_STEP_NODELIST")?;
        let first = hostlist::first(&list).ok_or_else(|| {
            job_error(format!("SLURM_STEP_NODELIST={list:?} is not a Slurm node list"))
        })?;
        // A heterogeneous step sorts its list, but numbers its nodes by component.
        let on_first = match self.get("SLURMD_NODENAME") {
            Some(own) => own == first,
            None => self.number::<u32>("SLURM_NODEID")? == 0,
        };
        let listens = on_first && self.number::<u32>("SLURM_LOCALID")? == 0;
        let one_node = self.number("SLURM_STEP_NUM_NODES").is_ok_and(|nodes: u32| nodes == 1);
        let name = format!("slurm {}.{}", self.text("SLURM_JOB_ID")?, self.text("SLURM_STEP_ID")?);
        Ok(Place::derived(&name, (!one_node).then_some(first), listens))
    }

    fn torch_place(&self, seat: Seat) -> Result<Place> {
        let host = self.text("MASTER_ADDR")?;
        let [port, run] = ["MASTER_PORT", "TORCHELASTIC_RUN_ID"].map(|name| self.get(name));
        let name = format!("torchrun {} {}", port.unwrap_or_default(), run.unwrap_or_default());
        let one_node = self.number("LOCAL_WORLD_SIZE").is_ok_and(|local: usize| local == seat.size);
        Ok(Place::derived(&name, (!one_node).then_some(host), seat.rank == 0))
    }
}

#[cfg(test)]
mod tests {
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
        detect(&config, &|name| pairs.iter().find(|pair| pair.0 == name).map(|it| it.1.to_owned()))
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let cases: [(&[&str], _); 12] = [
            (&[], Launcher::None),
            (&["SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0"], Launcher::None),
            (&["SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1"], Launcher::None),
            (&["SLURM_STEP_ID=-5 SLURM_PROCID=0"], Launcher::None),
            (&[STEP], Launcher::Slurm),
            (&[STEP, "PMI_RANK=1 PMI_SIZE=4 PMI_LOCAL_RANK=1"], Launcher::Slurm),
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
            let place = Place::derived("slurm 7.0", Some("n3".to_owned()), listens);
            let expected = Channel::Meeting(Seat { rank: 1, size: 4 }, place);
            assert_eq!(under(&[node, STEP]).unwrap().channel, expected, "{node}");
        }
    }

    #[test]
    fn a_root_replaces_the_launchers_channel() {
        let launch = under(&["PMI_RANK=2 PMI_SIZE=3 UCR_ROOT=a:1"]).unwrap();
        let place = Place::given("a:1", false).unwrap();
        assert_eq!(launch.channel, Channel::Meeting(Seat { rank: 2, size: 3 }, place));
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
            ("SLURM_PROCID=3", "not SLURM_STEP_NUM_TASKS"),
            ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "not SLURM_STEP_NODELIST"),
        ] {
            let error = under(&[variables]).unwrap_err().to_string();
            assert!(error.contains(named), "{variables}: {error}");
        }
    }
}
