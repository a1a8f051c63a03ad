//! What the workers of a context share: the open devices, the survey, and kept registrations.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Settings;
use super::budget::{self, Budget};
use super::device::{Device, DeviceList};
use super::fault::{Cause, Fault};
use super::library::Library;
use super::registry::Registry;
use super::survey::{PortReport, examine_all};
use crate::heap::Owned;

/// A survey that found a fault which may pass is repeated after this long.
const SURVEY_AGE: Duration = Duration::from_secs(2);

/// A context's RDMA devices. Each is open only while something uses it.
pub struct Adapters {
    pub(super) settings: Settings,
    pub(super) budget: Budget,
    pub(super) registry: Arc<Registry>,
    library: Result<&'static Library, Fault>,
    devices: Mutex<HashMap<String, Weak<Device>>>,
    surveyed: Mutex<Option<(Instant, Arc<[PortReport]>)>>,
}

impl Adapters {
    /// Loads libibverbs if the settings allow rc or ud. The `owned` memory stays registered.
    pub fn new(settings: Settings, owned: Arc<Owned>) -> Arc<Self> {
        let unwanted = Fault::new(Cause::Disabled, "UCR_TLS excludes it");
        let library =
            if settings.transports.contains(&true) { Library::get() } else { Err(unwanted) };
        Self::with_library(library, settings, owned)
    }

    pub(super) fn with_library(
        library: Result<&'static Library, Fault>,
        settings: Settings,
        owned: Arc<Owned>,
    ) -> Arc<Self> {
        let lockable = budget::lockable();
        let registry = Arc::new(Registry::new(&settings, owned, lockable));
        let (budget, (devices, surveyed)) = (Budget::new(lockable), Default::default());
        Arc::new(Self { settings, budget, registry, library, devices, surveyed })
    }

    pub(super) fn list(&self) -> Result<DeviceList, Fault> {
        DeviceList::new(self.library.clone()?)
    }

    /// The device with this name, with the context's one protection domain on it.
    pub(super) fn device(&self, name: &str) -> Result<Arc<Device>, Fault> {
        let mut devices = self.devices.lock();
        if let Some(device) = devices.get(name).and_then(Weak::upgrade) {
            // Another device may have taken the name of one that was removed unseen.
            match device.active_port(1) {
                Err(Fault { cause: Cause::NoDevice, .. }) => device.note_gone(),
                _ => return Ok(device),
            }
        }
        let device = self.list()?.open(name, &self.registry)?;
        devices.insert(name.into(), Arc::downgrade(&device));
        Ok(device)
    }

    /// The reports on all ports, which the first worker to ask has made.
    pub(super) fn survey(&self, now: Instant) -> Arc<[PortReport]> {
        let may_return = |report: &PortReport| {
            let passing = [Cause::PortDown, Cause::NoDevice, Cause::MemlockLimit, Cause::Failed];
            report
                .transports
                .iter()
                .any(|it| it.as_ref().is_err_and(|it| passing.contains(&it.cause)))
        };
        let mut surveyed = self.surveyed.lock();
        surveyed.take_if(|(when, all)| now > *when + SURVEY_AGE && all.iter().any(may_return));
        let wanted = self.settings.transports.contains(&true);
        let make = || (now, if wanted { examine_all(self).into() } else { Arc::default() });
        surveyed.get_or_insert_with(make).1.clone()
    }

    /// A port has changed, so the next peer gets a new survey.
    pub(super) fn forget_survey(&self) {
        *self.surveyed.lock() = None;
    }
}
