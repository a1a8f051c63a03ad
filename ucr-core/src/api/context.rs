//! The root of everything: settings, probed facts and the shared heap.

use std::fmt;
use std::sync::{Arc, OnceLock};

use ucr_transports::heap::Owned;
use ucr_transports::sys::fork::ForkGuard;
use ucr_transports::sys::{barrier, seccomp};

use super::buf::Buf;
use super::worker::Worker;
use crate::config::Config;
use crate::device::{self, Device};
use crate::engine::{Census, Engine, EngineLock, Service};
use crate::error::{Error, ErrorKind, Result};
use crate::inspect::Inspector;
use crate::lane::Lane;
use crate::log::log;
use crate::probe::Facts;
use crate::proto::rma::windows::Windows;
use crate::select::Traffic;
use crate::wireup::local::Host;

/// A process's settings and what it has found out about itself. Workers are made from it.
///
/// Clones share everything, and can go to other threads.
///
/// ```
/// # use ucr_core as ucr;
/// let config = ucr::Config::from_env()?.set("TLS", "self,mm")?;
/// let context = ucr::Context::with_config(config)?;
/// let worker = context.worker()?;
/// # Ok::<(), ucr::Error>(())
/// ```
#[derive(Clone)]
pub struct Context {
    host: Arc<Host>,
    /// The facts with `fork_init`, which takes loading libibverbs and so waits until it is asked for.
    all_facts: Arc<OnceLock<Facts>>,
    pub(super) windows: Arc<Windows>,
    pub(super) census: Arc<Census>,
    pub(super) inspector: Option<Arc<Inspector>>,
    service: Option<Arc<Service>>,
    guard: Arc<ForkGuard>,
}

impl Context {
    /// Reads the `UCR_*` variables and probes the system.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if a variable has a bad value. A fact that cannot be
    /// read is no error.
    pub fn new() -> Result<Self> {
        Self::with_config(Config::from_env()?)
    }

    /// Like [`new`](Self::new), with these settings in place of the environment's.
    pub fn with_config(mut config: Config) -> Result<Self> {
        config.take_effect();
        if let Some(conflict) = config.conflict() {
            return Err(Error::new(ErrorKind::Config, conflict));
        }
        if let Some(warning) = config.take_device_warning() {
            log!(warn, "UCR_NET_DEVICES: {warning}");
        }
        for warning in config.warnings() {
            log!(warn, "{warning}");
        }
        // Without Yama the call fails, and is not needed.
        if config.cma_ptracer
            && let Err(error) = ucr_transports::cma::allow_any_ptracer()
        {
            log!(debug, "UCR_CMA_PTRACER has no effect: {error}");
        }
        if config.ib_fork_init && !ucr_transports::verbs::fork_init() {
            log!(
                warn,
                "UCR_IB_FORK_INIT has no effect: libibverbs is missing, or has registered memory already"
            );
        }
        let guard = Arc::new(ForkGuard::new().map_err(|error| Error::system("map memory", error))?);
        let service = config.service_thread.then(|| Service::start(guard.clone())).transpose()?;
        let host = Host::new(config, Facts::probe());
        if host.config.inspect && host.config.tls.contains(Lane::Mm) && !seccomp::filtered() {
            // Registering takes milliseconds once the process has a second thread. The answer is not
            // kept, since the program may yet install a filter.
            _ = barrier::register_for_host();
        }
        Ok(Self {
            inspector: host.config.inspect.then(|| Inspector::of_process(&guard)).flatten(),
            host,
            all_facts: Arc::default(),
            windows: Arc::default(),
            census: Arc::default(),
            service: service.map(Arc::new),
            guard,
        })
    }

    /// The settings in force.
    pub fn config(&self) -> &Config {
        &self.host.config
    }

    /// What was probed when the context was made.
    pub fn facts(&self) -> &Facts {
        self.all_facts.get_or_init(|| self.host.facts.with_fork_init())
    }

    /// The record of the memory that stays registered with devices for as long as it lives.
    pub(super) fn owned(&self) -> &Arc<Owned> {
        &self.host.heap.owned
    }

    /// The facts without `fork_init`, which would load libibverbs.
    pub(crate) fn basic_facts(&self) -> &Facts {
        &self.host.facts
    }

    /// Tries each lane's devices, and lists them: the unusable ones too, with the cause.
    pub fn devices(&self) -> Vec<Device> {
        device::list(&self.host.config)
    }

    /// What each lane has carried for all of the context's workers and their peers, past or present.
    ///
    /// Any thread may ask. A worker whose thread stays within one call for 0.1 s is left out.
    pub fn traffic(&self) -> Result<Vec<(Lane, Traffic)>> {
        self.check_fork()?;
        let total = self.census.take();
        Ok(Lane::ALL.map(|lane| (lane, total.traffic(lane))).into())
    }

    /// Makes a worker for the calling thread. Peers can connect to it from now on.
    pub fn worker(&self) -> Result<Worker> {
        self.check_fork()?;
        let engine = Engine::new(self.host.clone(), self.windows.clone())?;
        Worker::new(self.clone(), engine, |engine| match &self.service {
            Some(service) => service.adopt(engine),
            None => EngineLock::new(engine, true).map(Arc::new),
        })
    }

    /// Allocates `len` zeroed bytes that local peers can copy from directly.
    ///
    /// # Errors
    /// [`Resource`](crate::ErrorKind::Resource), which names the limit, if they exceed the
    /// process's [`Headroom`](crate::Headroom).
    pub fn alloc(&self, len: usize) -> Result<Buf> {
        self.check_fork()?;
        let block =
            self.host.heap.allocate(len).map_err(|error| {
                Error::allocation(format_args!("allocate {len} bytes"), len, error)
            })?;
        Ok(Buf::new(block, len, self.guard.clone()))
    }

    #[inline(always)]
    pub(crate) fn is_forked(&self) -> bool {
        self.guard.forked()
    }

    #[inline(always)]
    pub(crate) fn check_fork(&self) -> Result<()> {
        if self.is_forked() { Err(Error::forked()) } else { Ok(()) }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("facts", &self.host.facts).finish_non_exhaustive()
    }
}
