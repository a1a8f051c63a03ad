//! The secret that stands in for `UCR_TOKEN`: a file in the home directory, made at first use.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::process::geteuid;
use ucr_transports::sys::descriptor::lift;

use crate::error::{no_randomness, restated};

const FILE_NAME: &str = ".ucr-secret";
const RANDOM_BYTES: usize = 32;
/// A network file system may go on denying for a moment that another host has made the file.
const ATTEMPTS: usize = 20;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(100);

/// This user's secret. The error says why there is none, and how to mend that.
pub fn load() -> io::Result<String> {
    // The password database is not asked, because a static binary may crash in it.
    let home = std::env::var_os("HOME").map(PathBuf::from).filter(|home| home.is_absolute());
    let path = home.ok_or_else(|| io::Error::other("HOME names no directory"))?.join(FILE_NAME);
    read_or_create(&path).map_err(|cause| {
        let text = format!("cannot use {}: {cause}", path.display());
        restated(cause, text)
    })
}

pub fn random() -> io::Result<String> {
    let mut bytes = [0; RANDOM_BYTES];
    getrandom::fill(&mut bytes).map_err(no_randomness)?;
    Ok(hex::encode(bytes))
}

fn read_or_create(path: &Path) -> io::Result<String> {
    for _ in 0..ATTEMPTS {
        match read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            outcome => return outcome,
        }
        match create(path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                thread::sleep(ATTEMPT_PAUSE);
            }
            outcome => outcome?,
        }
    }
    read(path)
}

/// Refuses a file that another user may have read or chosen. It is never replaced, because ranks
/// that did so at once would end up with different secrets.
fn read(path: &Path) -> io::Result<String> {
    let refuse = |fault: &str| io::Error::other(format!("it {fault}; delete it to get a new one"));
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path).map_err(|error| {
        if error.raw_os_error() == Some(libc::ELOOP) { refuse("is a symbolic link") } else { error }
    })?;
    let file = lift(file)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(refuse("is not a regular file"));
    }
    if metadata.uid() != geteuid().as_raw() {
        return Err(refuse("belongs to another user"));
    }
    if metadata.mode() & 0o077 != 0 {
        return Err(refuse("is open to other users"));
    }
    let mut text = Vec::new();
    file.take(4 * RANDOM_BYTES as u64).read_to_end(&mut text)?;
    let mut bytes = [0; RANDOM_BYTES];
    hex::decode_to_slice(text.trim_ascii(), &mut bytes).map_err(|_| refuse("is damaged"))?;
    Ok(hex::encode(bytes))
}

/// Gives the file its name only once it is whole, and never in place of another rank's.
fn create(path: &Path) -> io::Result<()> {
    let draft = path.with_extension(random()?);
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let outcome = lift(file).and_then(fill).and_then(|()| match fs::hard_link(&draft, path) {
        // NFS has only links, and some other file systems have only this kind of rename.
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            Ok(renameat_with(CWD, &draft, CWD, path, RenameFlags::NOREPLACE)?)
        }
        outcome => outcome,
    });
    // After a rename there is nothing to remove.
    let _ = fs::remove_file(&draft);
    outcome
}

fn fill(mut file: File) -> io::Result<()> {
    file.write_all(format!("{}\n", random()?).as_bytes())?;
    file.sync_all()
}
