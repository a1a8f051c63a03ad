//! A collective's arguments without their types, and the check that they fit each other.

use std::marker::PhantomData;

use super::call::{Call, Collective};
use super::fold::{self, Folder};
use super::operation::{Operation, Reduce};
use super::schedule::Position;
use crate::Plain;

/// All that a schedule depends on, apart from counts. Lengths are in elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signature {
    /// Without its count and root.
    call: Call,
    pub root: usize,
    /// `None` for a call in place.
    pub input_len: Option<usize>,
    pub output_len: usize,
    pub element_bytes: usize,
    pub element_align: usize,
    is_built_in: bool,
    is_integer: bool,
}

impl Signature {
    #[inline(always)]
    pub fn collective(&self) -> Collective {
        self.call.collective()
    }

    /// A vector may be cut only at multiples of this many elements.
    #[inline]
    pub fn block_len(&self) -> usize {
        if self.is_built_in { 1 } else { fold::block_len(self.element_bytes) }
    }

    /// Whether two ranks get the same bits from the same operands, even if their programs differ.
    #[inline]
    pub fn is_reproducible(&self) -> bool {
        self.is_built_in || self.is_integer
    }
}

#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub signature: Signature,
    /// The parts of the input, and those of the output. A call that has one list gives it as both.
    pub sent: &'a [usize],
    pub counts: &'a [usize],
}

/// What a schedule works on.
#[derive(Clone, Copy)]
pub struct Operands {
    pub input: *const u8,
    pub output: *mut u8,
    pub folder: Folder,
}

/// A call as the application has made it.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub(super) arguments: Arguments<'a>,
    pub(super) operands: Operands,
}

/// A task that is being put together, from parts that all have the element type `T`.
pub struct Draft<'a, T>(Task<'a>, PhantomData<T>);

impl<'a, T: Plain> Draft<'a, T> {
    /// A call in place that combines nothing, and has no root and no counts.
    #[inline(always)]
    pub fn new(collective: Collective, output: *mut [T]) -> Self {
        let signature = Signature {
            call: Call::new::<T>(collective, Operation::Sum),
            root: 0,
            input_len: None,
            output_len: output.len(),
            element_bytes: size_of::<T>(),
            element_align: align_of::<T>(),
            is_built_in: true,
            is_integer: T::UCR_SCALAR.class.is_integer(),
        };
        let operands =
            Operands { input: std::ptr::dangling(), output: output.cast(), folder: Folder::NONE };
        Self(
            Task { arguments: Arguments { signature, sent: &[], counts: &[] }, operands },
            PhantomData,
        )
    }

    #[inline(always)]
    pub fn set_root(&mut self, root: usize) {
        self.0.arguments.signature.root = root;
    }

    #[inline(always)]
    pub fn set_input(&mut self, input: *const [T]) {
        self.0.arguments.signature.input_len = Some(input.len());
        self.0.operands.input = input.cast();
    }

    /// `lists` are the call's lists of counts, in the order of its parameters.
    #[inline(always)]
    pub fn set_counts(&mut self, lists: &[&'a [usize]]) {
        if let (Some(first), Some(last)) = (lists.first(), lists.last()) {
            (self.0.arguments.sent, self.0.arguments.counts) = (first, last);
        }
    }

    #[inline(always)]
    pub fn set_operation<R: Reduce<T>>(&mut self, operation: &R) {
        let signature = &mut self.0.arguments.signature;
        signature.call = Call::new::<T>(signature.collective(), Operation::of::<R>());
        signature.is_built_in = fold::is_built_in::<T, R>();
        self.0.operands.folder = Folder::new::<T, R>(operation);
    }

    #[inline(always)]
    pub fn finish(self) -> Task<'a> {
        self.0
    }
}

/// Why arguments are refused.
pub type Reason = String;

impl Arguments<'_> {
    /// The call that the other ranks must make too.
    pub fn check(&self, at: Position) -> Result<Call, Reason> {
        let Signature { call, root, input_len, output_len, .. } = self.signature;
        let (collective, is_root) = (call.collective(), root == at.rank);
        if root >= at.size {
            return Err(format!("there is no rank {root} among {} to be the root", at.size));
        }
        let output = Buffer { name: input_len.map_or("data", |_| "output"), len: output_len };
        let apart = input_len.map(|len| Buffer { name: "input", len });
        let (input, own_output) = (apart.unwrap_or(output), apart.map(|_| output));
        let count = match collective {
            Collective::Barrier | Collective::Broadcast => output.len,
            Collective::Reduce | Collective::Gather if !is_root => input.len,
            Collective::Scatter if !is_root => output.len,
            Collective::Gatherv | Collective::Scatterv if !is_root => 0,
            Collective::Reduce
            | Collective::Allreduce
            | Collective::Scan
            | Collective::ExclusiveScan => output.needs(input.len, "as many as the input")?,
            Collective::Allgather | Collective::Gather | Collective::Split => {
                output.equal_parts(at, apart)?
            }
            Collective::Scatter => input.equal_parts(at, own_output)?,
            Collective::Alltoall => {
                let block = input.equal_parts(at, None)?;
                output.needs(input.len, "as many as the input").map(|_| block)?
            }
            Collective::Gatherv | Collective::Allgatherv => {
                output.counted_parts(at, ("counts", self.counts), apart)?
            }
            Collective::Scatterv | Collective::ReduceScatter => {
                input.counted_parts(at, ("counts", self.sent), own_output)?
            }
            Collective::Alltoallv if apart.is_none() => {
                output.counted_parts(at, ("counts", self.counts), None)?
            }
            Collective::Alltoallv => self.check_both_counts(at, input, output)?,
        };
        Ok(match collective {
            _ if collective.has_private_counts() => call.with_root(root),
            _ if collective.has_common_counts() => {
                call.with_count(count).with_common_counts(self.counts)
            }
            _ => call.with_count(count).with_root(root),
        })
    }

    fn check_both_counts(&self, at: Position, input: Buffer, output: Buffer) -> Length {
        input.counted_parts(at, ("send counts", self.sent), None)?;
        output.counted_parts(at, ("receive counts", self.counts), None)?;
        let (rank, sent, received) = (at.rank, self.sent[at.rank], self.counts[at.rank]);
        if sent != received {
            return Err(format!(
                "the counts have rank {rank} send itself {sent} elements, but receive {received}"
            ));
        }
        Ok(sent)
    }
}

type Length = Result<usize, Reason>;

#[derive(Clone, Copy)]
struct Buffer {
    name: &'static str,
    len: usize,
}

impl Buffer {
    #[inline]
    fn needs(self, needed: usize, rule: impl std::fmt::Display) -> Length {
        let Self { name, len } = self;
        if len != needed {
            return Err(format!("the {name} has {len} elements, but needs {needed}: {rule}"));
        }
        Ok(len)
    }

    /// The length of each rank's part, of which this rank's has a buffer of its own unless the call
    /// is in place.
    #[inline]
    fn equal_parts(self, at: Position, own: Option<Self>) -> Length {
        let (Self { name, len }, size) = (self, at.size);
        match own {
            Some(own) if own.len.checked_mul(size) == Some(len) => Ok(own.len),
            Some(own) => Err(format!(
                "the {name} has {len} elements, but needs {}: one {} per rank",
                own.len as u128 * size as u128,
                own.name
            )),
            None if len % size == 0 => Ok(len / size),
            None => Err(format!("the {name}'s {len} elements do not divide among {size} ranks")),
        }
    }

    /// The length of all parts together.
    #[inline]
    fn counted_parts(self, at: Position, list: (&str, &[usize]), own: Option<Self>) -> Length {
        let (Self { name, len }, (list, counts)) = (self, list);
        if counts.len() != at.size {
            let (given, size) = (counts.len(), at.size);
            return Err(format!("there are {given} {list} for {size} ranks: each needs one"));
        }
        let sum: u128 = counts.iter().map(|&count| count as u128).sum();
        if sum != len as u128 {
            return Err(format!("the {list} add up to {sum}, but the {name} has {len} elements"));
        }
        if let Some(own) = own {
            own.needs(counts[at.rank], format_args!("rank {}'s entry in the {list}", at.rank))?;
        }
        Ok(len)
    }
}
