//! Ends a Slurm step whose tasks have no open channel to Slurm.

use std::ffi::{CString, OsStr, c_char};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::Command;
use std::{env, ptr};

/// The variables that lead `scancel` to the cluster. Others would change what it does.
const VARIABLES: [&str; 3] = ["SLURM_CONF", "SLURM_CONF_SERVER", "LD_LIBRARY_PATH"];

/// The command, prepared in advance because the watcher cannot allocate.
pub struct Scancel {
    command: [CString; 2],
    variables: Vec<CString>,
}

impl Scancel {
    /// `step` is `job.step`. `None` if the program is not on the path.
    pub fn find(step: &str) -> Option<Self> {
        // Only `number.number` is accepted. Anything else might name a whole job, or be taken for
        // an option.
        let (job, number) = step.split_once('.')?;
        job.parse::<u32>().and(number.parse::<u32>()).ok()?;
        let path = env::var_os("PATH")?;
        let mut programs = env::split_paths(&path).map(|directory| directory.join("scancel"));
        let program = programs.find(|it| it.is_absolute() && it.is_file())?;
        let program = CString::new(program.into_os_string().into_vec()).ok()?;
        let entry = |(name, value)| CString::new(format!("{name}={value}")).ok();
        Some(Self {
            // No `--signal`: with one, scancel contacts each node itself, and might be killed
            // before it reaches the last.
            command: [program, CString::new(step).ok()?],
            variables: variables().filter_map(entry).collect(),
        })
    }

    pub fn run(&self) {
        let [program, step] =
            self.command.each_ref().map(|word| OsStr::from_bytes(word.to_bytes()));
        // If it fails, the other ranks still see this one go.
        let _ = Command::new(program).arg(step).env_clear().envs(variables()).status();
    }

    /// Replaces the calling process, which is the watcher, by `scancel`. Returns only on failure.
    pub fn exec(&self) {
        let (command, variables) = (pointers(&self.command), pointers(&self.variables));
        // SAFETY: both lists end in null, and their strings live as long as `self`. A failure
        // writes the errno of a rank that has ended.
        unsafe { libc::execve(command[0], command.as_ptr(), variables.as_ptr()) };
    }
}

fn variables() -> impl Iterator<Item = (&'static str, String)> {
    VARIABLES.into_iter().filter_map(|name| Some((name, env::var(name).ok()?)))
}

/// Up to three strings, and then null.
fn pointers(words: &[CString]) -> [*const c_char; 4] {
    std::array::from_fn(|index| words.get(index).map_or(ptr::null(), |word| word.as_ptr()))
}
