//! The collectives' entry points: they check the arguments, and hand an algorithm its [`Link`].

mod alltoall;
mod link;
mod operation;
mod reduce;
mod spread;

pub use operation::{Max, Min, Product, Reduce, Sum};

use self::link::{Call, Link, Links};
use super::Job;
use crate::{Error, ErrorKind, Plain, Result};

/// What a job keeps between collectives, so that they need not allocate.
pub struct Collectives {
    links: Links,
    scratch: Scratch,
}

impl Collectives {
    /// `table` is the gathered cards, which are the same on all ranks and differ between jobs.
    pub(super) fn new(table: &[u8]) -> Self {
        Self { links: Links::new(table), scratch: Scratch(Vec::new()) }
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
        self.run(Call::new("barrier", 0, 0), |link, _| spread::barrier(link))
    }

    /// Copies `root`'s `data` into every other rank's.
    pub fn broadcast<T: Plain>(&self, root: usize, data: &mut [T]) -> Result<()> {
        self.roster.check(root)?;
        let call = Call::new("broadcast", size_of_val(data), root);
        self.run(call, |link, _| spread::broadcast(link, root, data))
    }

    /// Like [`allreduce`](Self::allreduce), with the same bits, but only `root` gets the result.
    /// The other ranks' `output` is not used, and may be empty.
    pub fn reduce<T: Plain>(
        &self,
        root: usize,
        input: &[T],
        output: &mut [T],
        operation: impl Reduce<T>,
    ) -> Result<()> {
        self.roster.check(root)?;
        if self.rank() == root {
            check_output(output.len(), input.len(), "as many as the input")?;
        }
        self.run(Call::new("reduce", size_of_val(input), root), |link, scratch| {
            reduce::reduce(link, scratch, root, input, output, &operation)
        })
    }

    /// Combines all ranks' `input` element by element, into every rank's `output`.
    ///
    /// Operands stay in rank order, and their grouping depends on the job's size alone. So every
    /// rank gets the same floating-point bits, whatever the lanes, the nodes or the length.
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
        check_output(output.len(), input.len(), "as many as the input")?;
        self.run(Call::new("allreduce", size_of_val(input), 0), |link, scratch| {
            reduce::allreduce(link, scratch, input, output, &operation)
        })
    }

    /// Fills every rank's `output` with all ranks' `input`, in rank order.
    pub fn allgather<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        check_output(output.len(), input.len().saturating_mul(self.size()), "one input per rank")?;
        let call = Call::new("allgather", size_of_val(input), 0);
        self.run(call, |link, _| spread::allgather(link, input, output))
    }

    /// Cuts `input` into one equal block per rank, and sends block `r` to rank `r`. Block `r` of
    /// `output` comes from rank `r`.
    pub fn alltoall<T: Plain>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        let (len, size) = (input.len(), self.size());
        if len % size != 0 {
            let text = format!("the input's {len} elements do not divide among {size} ranks");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        check_output(output.len(), len, "as many as the input")?;
        self.run(Call::new("alltoall", size_of_val(input), 0), |link, scratch| {
            alltoall::alltoall(link, scratch, input, output)
        })
    }

    #[inline]
    fn run(
        &self,
        call: Call,
        algorithm: impl FnOnce(&Link<'_>, &mut Scratch) -> Result<()>,
    ) -> Result<()> {
        let mut collectives = self.collectives.try_borrow_mut().map_err(|_| {
            Error::new(ErrorKind::InvalidInput, "a collective was called from inside another")
        })?;
        let Collectives { links, scratch } = &mut *collectives;
        links.run(&self.roster, call, |link| algorithm(link, scratch))
    }
}

#[inline]
fn check_output(len: usize, needed: usize, rule: &str) -> Result<()> {
    if len != needed {
        let text = format!("the output has {len} elements, but needs {needed}: {rule}");
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    Ok(())
}

/// The powers of two below `size`, rising.
fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().trailing_zeros()).map(|exponent| 1 << exponent)
}
