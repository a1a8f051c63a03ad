//! The collectives' entry points: they check the arguments, and give an algorithm its [`Execution`].

mod alltoall;
mod blame;
mod call;
mod communicator;
mod fold;
mod handover;
mod history;
mod operation;
mod reduce;
mod spread;
mod transfer;
mod wait;
mod watch;
mod wire;

use std::cell::RefCell;

pub use operation::{Max, Min, Product, Reduce, Sum};

use self::call::{Call, Collective};
use self::communicator::{Communicator, Execution};
use self::operation::Operation;
use super::Job;
use crate::{Error, ErrorKind, Plain, Result};

/// What a job keeps between collectives, so that they need not allocate.
pub struct Collectives {
    communicator: Communicator,
    /// Borrowed for as long as a collective runs.
    scratch: RefCell<Scratch>,
}

impl Collectives {
    /// `table` is the gathered cards, which are the same on all ranks and differ between jobs.
    pub(super) fn new(table: &[u8]) -> Self {
        Self { communicator: Communicator::new(table), scratch: RefCell::new(Scratch(Vec::new())) }
    }
}

/// Working memory that only grows. The algorithms bound what they ask of it.
struct Scratch(Vec<u8>);

impl Scratch {
    fn take<T: Plain>(&mut self, len: usize) -> &mut [T] {
        let align = align_of::<T>().max(64);
        let needed = len * size_of::<T>() + align;
        if self.0.len() < needed {
            self.0.resize(needed, 0);
        }
        let padding = self.0.as_ptr().addr().wrapping_neg() % align;
        // SAFETY: the range is aligned, initialized and inside the vector, which it borrows, and
        // any bytes are a valid `T`.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().add(padding).cast(), len) }
    }
}

impl Job {
    /// Returns when every rank has called it.
    ///
    /// # Errors
    /// See [Collectives](Job#collectives), for this and the other collectives.
    pub fn barrier(&self) -> Result<()> {
        self.run(Call::BARRIER, |execution, _| spread::barrier(execution))
    }

    /// Copies `root`'s `data` into every other rank's.
    pub fn broadcast<T: Plain>(&self, root: usize, data: &mut [T]) -> Result<()> {
        self.check_root("broadcast", root)?;
        let call = Call::new::<T>(Collective::Broadcast, data.len()).with_root(root);
        self.run(call, |execution, _| spread::broadcast(execution, root, data))
    }

    /// Like [`allreduce`](Self::allreduce), with the same bits, but only `root` gets the result,
    /// or an [`Overflow`](ErrorKind::Overflow). The other ranks' `output` is not used, and may be
    /// empty.
    pub fn reduce<T: Plain>(
        &self,
        root: usize,
        input: &[T],
        output: &mut [T],
        operation: impl Reduce<T>,
    ) -> Result<()> {
        self.check_root("reduce", root)?;
        if self.rank() == root {
            self.check_output("reduce", output.len(), input.len(), "as many as the input")?;
        }
        let call = reduction(Collective::Reduce, input, &operation).with_root(root);
        self.run(call, |execution, scratch| {
            reduce::reduce(execution, scratch, root, input, output, &operation)
        })
    }

    /// Combines all ranks' `input` element by element, into every rank's `output`.
    ///
    /// Operands stay in rank order, and their grouping depends on the job's size alone. So every
    /// rank gets the same floating-point bits, whatever the lanes, the nodes or the length.
    ///
    /// If an integer [`Sum`] or [`Product`] overflows, even in a partial result, every rank gets
    /// [`Overflow`](ErrorKind::Overflow), and the job's collectives go on working.
    ///
    /// ```
    /// # use ucr_core as ucr;
    /// # let job = ucr::Job::from_env()?;
    /// let mut flags = [0];
    /// job.allreduce(&[1 << job.rank()], &mut flags, |a: u64, b: u64| a | b)?;
    /// assert_eq!(flags[0].count_ones() as usize, job.size());
    /// # Ok::<(), ucr::Error>(())
    /// ```
    pub fn allreduce<T: Plain>(
        &self,
        input: &[T],
        output: &mut [T],
        operation: impl Reduce<T>,
    ) -> Result<()> {
        self.check_output("allreduce", output.len(), input.len(), "as many as the input")?;
        self.run(reduction(Collective::Allreduce, input, &operation), |execution, scratch| {
            reduce::allreduce(execution, scratch, input, output, &operation)
        })
    }

    /// Fills every rank's `output` with all ranks' `input`, in rank order.
    pub fn allgather<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        let needed = input.len().saturating_mul(self.size());
        self.check_output("allgather", output.len(), needed, "one input per rank")?;
        let call = Call::new::<T>(Collective::Allgather, input.len());
        self.run(call, |execution, _| spread::allgather(execution, input, output))
    }

    /// Cuts `input` into one equal block per rank, and sends block `r` to rank `r`. Block `r` of
    /// `output` comes from rank `r`.
    pub fn alltoall<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        let (len, size) = (input.len(), self.size());
        if len % size != 0 {
            let text = format!("the input's {len} elements do not divide among {size} ranks");
            return Err(self.refuse("alltoall", &text));
        }
        self.check_output("alltoall", output.len(), len, "as many as the input")?;
        self.run(Call::new::<T>(Collective::Alltoall, len / size), |execution, scratch| {
            alltoall::alltoall(execution, scratch, input, output)
        })
    }

    #[inline(always)]
    fn run(
        &self,
        call: Call,
        algorithm: impl FnOnce(&Execution<'_>, &mut Scratch) -> Result<()>,
    ) -> Result<()> {
        let collectives = self.collectives.borrow();
        let Ok(mut scratch) = collectives.scratch.try_borrow_mut() else {
            return Err(self.refuse(call.name(), "it was called from inside another collective"));
        };
        collectives
            .communicator
            .run(&self.roster, call, |execution| algorithm(execution, &mut scratch))
    }

    #[inline]
    fn check_root(&self, name: &str, root: usize) -> Result<()> {
        self.roster.check(root).map_err(|error| self.refuse(name, &error.to_string()))
    }

    #[inline]
    fn check_output(&self, name: &str, len: usize, needed: usize, rule: &str) -> Result<()> {
        if len != needed {
            let text = format!("the output has {len} elements, but needs {needed}: {rule}");
            return Err(self.refuse(name, &text));
        }
        Ok(())
    }

    /// A refused call counts like any other, so that a later one is not taken for it.
    #[cold]
    fn refuse(&self, name: &str, reason: &str) -> Error {
        let error = Error::new(ErrorKind::InvalidInput, format!("{name}: {reason}"));
        let collectives = self.collectives.borrow();
        match collectives.scratch.try_borrow_mut() {
            Ok(_running) => collectives.communicator.refuse(&self.roster, &error),
            // Another collective is running and owns the messages, so this one is only recorded.
            Err(_) => _ = collectives.communicator.history.record_refusal(&error),
        }
        error
    }
}

#[inline(always)]
fn reduction<T: Plain, R: Reduce<T>>(collective: Collective, input: &[T], _: &R) -> Call {
    Call::new::<T>(collective, input.len()).with_operation(Operation::of::<R>())
}

/// The powers of two below `size`, rising.
fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().trailing_zeros()).map(|exponent| 1 << exponent)
}
