//! The root of everything: settings, probed facts and the shared heap.

use std::fmt;
use std::sync::{Arc, OnceLock};

use ucr_transports::heap::Heap;
use ucr_transports::sys::fork::ForkGuard;

use super::buf::Buf;
use super::worker::Worker;
use crate::config::Config;
use crate::device::{self, Device};
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::probe::Facts;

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
    config: Arc<Config>,
    facts: Arc<Facts>,
    /// The same with `fork_init`, which takes loading libibverbs and so waits until it is asked for.
    all_facts: Arc<OnceLock<Facts>>,
    heap: Arc<Heap>,
    guard: Arc<ForkGuard>,
}

impl Context {
    /// Reads the `UCR_*` variables and probes the system.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] if a variable has a bad value. A fact that cannot be read is no error.
    pub fn new() -> Result<Self> {
        Self::with_config(Config::from_env()?)
    }

    /// Like [`new`](Self::new), with these settings in place of the environment's.
    pub fn with_config(config: Config) -> Result<Self> {
        for warning in config.warnings() {
            tracing::warn!("{warning}");
        }
        // Without Yama the call fails, and is not needed.
        if config.cma_ptracer
            && let Err(error) = ucr_transports::cma::allow_any_ptracer()
        {
            tracing::debug!("UCR_CMA_PTRACER has no effect: {error}");
        }
        if config.ib_fork_init && !ucr_transports::verbs::fork_init() {
            tracing::warn!(
                "UCR_IB_FORK_INIT has no effect: libibverbs is missing, or has registered memory already"
            );
        }
        let guard = ForkGuard::new().map_err(|error| Error::system("map memory", error))?;
        Ok(Self {
            config: config.into(),
            facts: Facts::probe().into(),
            all_facts: Arc::default(),
            heap: Arc::default(),
            guard: guard.into(),
        })
    }

    /// The settings in force.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// What was probed when the context was made.
    pub fn facts(&self) -> &Facts {
        self.all_facts.get_or_init(|| self.facts.with_fork_init())
    }

    /// The facts without `fork_init`, which would load libibverbs.
    pub(crate) fn basic_facts(&self) -> &Facts {
        &self.facts
    }

    /// Tries each lane's devices, and lists them: the unusable ones too, with the cause.
    pub fn devices(&self) -> Vec<Device> {
        device::list(&self.config)
    }

    /// Makes a worker for the calling thread. Peers can connect to it from now on.
    pub fn worker(&self) -> Result<Worker> {
        self.check_fork()?;
        Ok(Worker::new(
            self.clone(),
            Engine::new(self.config.clone(), Facts::clone(&self.facts), self.heap.clone())?,
        ))
    }

    /// Allocates `len` zeroed bytes that local peers can copy from directly.
    pub fn alloc(&self, len: usize) -> Result<Buf> {
        self.check_fork()?;
        let block = self
            .heap
            .allocate(len)
            .map_err(|error| Error::system(format_args!("allocate {len} bytes"), error))?;
        Ok(Buf::new(block, len, self.guard.clone()))
    }

    pub(super) fn fork_mark(&self) -> *const u8 {
        self.guard.mark()
    }

    #[inline(always)]
    pub(crate) fn is_forked(&self) -> bool {
        self.guard.forked()
    }

    #[inline(always)]
    pub(crate) fn check_fork(&self) -> Result<()> {
        if self.is_forked() { Err(forked()) } else { Ok(()) }
    }
}

#[cold]
fn forked() -> Error {
    Error::new(
        ErrorKind::Forked,
        "this handle was inherited through fork; make a new Context in the child",
    )
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("facts", &self.facts).finish_non_exhaustive()
    }
}
