//! Keys to a part of a window.

use std::fmt;
use std::ops::RangeBounds;

use super::{Registration, Window};
use crate::api::key::Key;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::rma::access::Access;

/// A key of its own to a part of a [`Window`], with some of the window's rights.
///
/// A peer opens it like any window, and counts offsets from the start of the part. Dropping it
/// revokes this key alone. Revoking the window revokes it too.
///
/// No peer maps a subwindow, since a mapping would show it the rest of the window. It is reached as
/// [exposed](crate::Worker::expose) memory is.
///
/// ```
/// # use ucr_core as ucr;
/// let worker = ucr::Context::new()?.worker()?;
/// let window = worker.expose(b"mine, yours".to_vec(), ucr::Access::all())?;
/// let yours = window.subwindow(6.., ucr::Access::READ)?;
///
/// let remote = worker.connect(worker.address())?.open(&yours.key())?;
/// let mut text = [0_u8; 5];
/// remote.get(0, &mut text)?;
/// assert_eq!(&text, b"yours");
///
/// yours.revoke();
/// assert!(remote.get(0, &mut text).is_err());
/// # Ok::<(), ucr::Error>(())
/// ```
#[must_use = "dropping a subwindow revokes its key"]
pub struct Subwindow(Registration);

impl<B> Window<B> {
    /// Makes a new key that opens only these `bytes` of the window, and allows only `access`.
    /// Subwindows may overlap.
    ///
    /// # Errors
    /// [`Access`](ErrorKind::Access) if the window lacks one of the bytes or of the rights.
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the key would allow atomics, and the part does
    /// not start at a multiple of 8.
    pub fn subwindow(&self, bytes: impl RangeBounds<usize>, access: Access) -> Result<Subwindow> {
        let (Registration { region, worker }, bytes) = (&*self.registration, self.range(bytes)?);
        let lacking = access - region.exposed().access();
        if !lacking.is_empty() {
            let names = Vec::from_iter(lacking.iter_names().map(|(name, _)| name)).join(" and ");
            let text = format!("a subwindow cannot allow {names}, which its window does not");
            return Err(Error::new(ErrorKind::Access, text));
        } else if access.contains(Access::ATOMIC) && !bytes.start.is_multiple_of(size_of::<u64>()) {
            let start = bytes.start;
            let text = format!(
                "a subwindow that allows atomics starts at a multiple of 8, not at {start}"
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let _engine = worker.inspect()?;
        // SAFETY: the bytes and the rights are the window's, and the engine's lock is held.
        let part = unsafe { region.part(bytes, access) }?;
        Ok(Subwindow(Registration { region: part, worker: worker.clone() }))
    }
}

impl Subwindow {
    /// What a peer passes to [`Endpoint::open`](crate::Endpoint::open).
    pub fn key(&self) -> Key {
        self.0.region.key()
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.0.region.len()
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Makes this key an error from now on. No peer can still read or write by it, and the window's
    /// other keys go on working.
    pub fn revoke(self) {}
}

impl Drop for Subwindow {
    fn drop(&mut self) {
        let Registration { region, worker } = &self.0;
        // Without the engine, the region's own drop revokes the key, and a small window keeps its file.
        if let Ok(mut engine) = worker.enter() {
            // A peer that is told stops using the device's key, whose refusal would break its link.
            engine.end_registrations(region.key().0, &mut region.exposed().sharing());
            region.revoke();
            let whole = region.exposed().whole();
            whole.leave_file(&mut whole.sharing());
        }
    }
}

impl fmt::Debug for Subwindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subwindow").field("len", &self.len()).finish_non_exhaustive()
    }
}
