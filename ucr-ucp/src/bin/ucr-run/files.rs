//! Where the libraries are, in a build directory or under a prefix, and their installation.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

const LIBRARY: &str = "libucp.so.0";
const UNDER_PREFIX: &str = "lib/ucr";

/// This program, the library, and the directory of the stand-ins that `build.rs` has made.
pub struct Files {
    pub program: PathBuf,
    library: PathBuf,
    stand_ins: PathBuf,
}

impl Files {
    /// Finds the files relative to this program, so that they may be moved together.
    pub fn find() -> io::Result<Self> {
        let program = env::current_exe()?;
        let beside = program.parent().unwrap_or(&program);
        let installed = beside.with_file_name(UNDER_PREFIX);
        // `cargo build` copies the library next to this program, but `cargo test` renews only this.
        let built = beside.join("deps/libucr_ucp.so");
        let files = if built.is_file() {
            // `OUT_DIR` ends in build/ucr-ucp-HASH/out.
            let out: Vec<_> = Path::new(env!("OUT_DIR")).iter().collect();
            let out: PathBuf = out[out.len().saturating_sub(3)..].iter().collect();
            Self { library: built, stand_ins: beside.join(out), program }
        } else {
            Self { library: installed.join(LIBRARY), stand_ins: installed, program }
        };
        // The loader would only warn of a missing file, and then run the command on UCX.
        let missing = files.preloaded().chain(files.opened()).find(|file| !file.is_file());
        match missing {
            None => Ok(files),
            Some(file) => Err(io::Error::other(format!(
                "{} is missing; `cargo run --release -p ucr-ucp -- --install PREFIX` installs \
                 ucr-run with its libraries",
                file.display()
            ))),
        }
    }

    /// What must be in `LD_PRELOAD`. A search path would not do, since an MPI's `RPATH` outranks it.
    pub fn preloaded(&self) -> impl Iterator<Item = PathBuf> {
        let linked = env!("LINKED_STAND_INS").split(' ').map(|name| self.stand_ins.join(name));
        [self.library.clone()].into_iter().chain(linked)
    }

    fn opened(&self) -> impl Iterator<Item = PathBuf> {
        env!("OPENED_STAND_INS").split(' ').map(|name| self.stand_ins.join(name))
    }

    /// The one directory that holds every library.
    pub fn directory(&self) -> &Path {
        let common = self.stand_ins.ancestors().find(|it| self.library.starts_with(it));
        common.unwrap_or(&self.stand_ins)
    }

    /// The libraries get a directory of their own, where they hide UCX from no other program.
    pub fn install(&self, prefix: &Path) -> io::Result<()> {
        let libraries = prefix.join(UNDER_PREFIX);
        replace(&self.library, &libraries.join(LIBRARY))?;
        for stand_in in self.preloaded().skip(1).chain(self.opened()) {
            replace(&stand_in, &libraries.join(stand_in.file_name().unwrap_or_default()))?;
        }
        replace(&self.program, &prefix.join("bin/ucr-run"))
    }
}

/// Copies by way of a new file, since writing into the old one would crash the jobs that map it.
fn replace(from: &Path, to: &Path) -> io::Result<()> {
    let new = to.with_added_extension("new");
    fs::create_dir_all(to.parent().unwrap_or(to))
        .and_then(|()| fs::copy(from, &new))
        .and_then(|_| fs::rename(&new, to))
        .map_err(|error| io::Error::other(format!("cannot write {}: {error}", to.display())))
}
