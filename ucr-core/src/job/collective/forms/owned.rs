//! The nonblocking collectives that own their buffers.

use std::panic::{self, AssertUnwindSafe};
use std::ptr::slice_from_raw_parts_mut;
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::each_collective;
use crate::api::buffer::bytes_of;
use crate::job::collective::queue::Pinned;
use crate::job::collective::{Collective, Task};
use crate::{
    Buf, Error, ErrorKind, Group, Page, Plain, RecvBuffer, Reduce, Request, Result, SendBuffer,
};

/// An owned buffer of one type of element, for a nonblocking collective.
///
/// A collective uses the elements that the buffer has, and so never the spare capacity of a `Vec`.
pub trait Elements: SendBuffer {
    /// What its bytes are. A collective refuses bytes that are not whole, aligned elements.
    type Item: Plain;
}

macro_rules! elements {
    ($([$($generics:tt)*] $item:ty: $($buffer:ty),*;)*) => {$(
        elements!(@each [$($generics)*] $item: $($buffer),*);
    )*};
    (@each $generics:tt $item:ty: $($buffer:ty),*) => {$(
        elements!(@one $generics $item: $buffer);
    )*};
    (@one [$($generics:tt)*] $item:ty: $buffer:ty) => {
        impl<$($generics)*> Elements for $buffer {
            type Item = $item;
        }
    };
}
elements! {
    [T: Plain] T: Vec<T>, Box<[T]>, Arc<[T]>, Rc<[T]>, Arc<Vec<T>>, Rc<Vec<T>>, Page<T>, &'static [T];
    [T: Plain, const N: usize] T: &'static [T; N];
    [] u8: Buf, Arc<Buf>, Rc<Buf>, Bytes, BytesMut;
}

#[inline]
fn as_items<T>(bytes: *mut [u8]) -> Result<*mut [T]> {
    let (start, size) = (bytes.cast::<T>(), size_of::<T>());
    if !start.is_aligned() || !bytes.len().is_multiple_of(size) {
        let text = format!("a buffer's bytes are not aligned elements of {size} bytes each");
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    Ok(slice_from_raw_parts_mut(start, bytes.len() / size.max(1)))
}

#[inline]
pub(crate) fn input_of<B: Elements>(buffer: &B) -> Result<*const [B::Item]> {
    as_items(std::ptr::from_ref(bytes_of(buffer)?).cast_mut()).map(<*mut _>::cast_const)
}

#[inline]
pub(crate) fn output_of<B: Elements + RecvBuffer>(buffer: &mut B) -> Result<*mut [B::Item]> {
    let len = bytes_of(buffer)?.len();
    as_items(slice_from_raw_parts_mut(buffer.room().cast(), len))
}

impl Group {
    /// # Safety
    /// `describe` refers only to the operation, and to bytes that stay valid for as long as the buffers
    /// are neither used nor dropped.
    #[inline]
    pub(crate) unsafe fn start<'a, B: 'static, R: 'static>(
        &self,
        (collective, root): (Collective, usize),
        buffers: B,
        operation: R,
        describe: impl FnOnce(&mut B, &R) -> Result<Task<'a>>,
    ) -> Request<(), B> {
        let communicator = &self.communicator;
        let start = |buffers: &mut B| {
            let refuse = |error| communicator.count_refusal(collective, root, error);
            let (operation, task) = Pinned::new(operation, |operation| {
                panic::catch_unwind(AssertUnwindSafe(|| describe(buffers, operation)))
            });
            let task = task.unwrap_or_else(|payload| {
                refuse(Error::new(ErrorKind::InvalidInput, "a method of a buffer has panicked"));
                panic::resume_unwind(payload)
            });
            let task = task.map_err(refuse)?;
            // SAFETY: the request keeps the buffers until the call has ended, even if it is dropped.
            unsafe { communicator.submit(&task, operation) }
        };
        // SAFETY: passed on to the caller.
        unsafe { self.worker().collective_request(buffers, start) }
    }

    /// Starts a [`barrier`](Self::barrier).
    pub fn ibarrier(&self) -> Request<()> {
        let task = super::task!(Barrier()()(&mut [0_u8; 0][..])()());
        // SAFETY: it has no memory.
        unsafe { self.start((Collective::Barrier, 0), (), (), |(), ()| Ok(task)) }
    }
}

/// Starts a row of the list on `$holder`, in which `$open` finds the buffers.
macro_rules! start_owned {
    (
        $group:expr, $holder:expr, $open:expr;
        $kind:ident ($($root:ident)?) ($($input:ident)?) $output:ident ($($counts:expr,)*) ($($operation:ident)?)
    ) => {{
        use $crate::job::collective::{self, Collective, task};
        let call = (Collective::$kind, 0 $(+ $root)?);
        // SAFETY: by the contracts of `SendBuffer` and `RecvBuffer`.
        #[allow(unused_parens)]
        unsafe {
            $group.start(call, $holder, ($($operation)?), |holder, ($($operation)?): &_| {
                let ($($input,)? $output) = $open(holder);
                Ok(task!(
                    $kind ($($root)?) ($(collective::input_of($input)?)?) (collective::output_of($output)?) ($($counts,)*) ($($operation)?)
                ))
            })
        }
    }};
}

pub(crate) use start_owned;

macro_rules! methods {
    ($(
        $(#[$_doc:meta])* $name:ident $start:ident $kind:ident
        ($($root:ident)?) ($($input:ident $input_type:ident)?) ($($sent:ident)?)
        $output:ident ($($counts:ident)?) ($($operation:ident)?);
    )*) => {$(
        #[doc = concat!("Starts [`", stringify!($name), "`](Self::", stringify!($name), ").")]
        #[allow(unused_parens)]
        pub fn $start<$($input_type: Elements<Item = O::Item>,)? O: Elements + RecvBuffer>(
            &self,
            $($root: usize,)?
            $($input: $input_type,)?
            $($sent: &[usize],)?
            $output: O,
            $($counts: &[usize],)?
            $($operation: impl Reduce<O::Item> + 'static,)?
        ) -> Request<(), ($($input_type,)? O)> {
            start_owned!(
                self, ($($input,)? $output), std::convert::identity::<&mut _>;
                $kind ($($root)?) ($($input)?) $output ($($sent,)? $($counts,)?) ($($operation)?)
            )
        }
    )*};
}

/// # Nonblocking collectives
///
/// Each takes its buffers, and gives them back with its result: the input and the output as a pair,
/// or the data alone. [`scope`](Self::scope) has the same calls on borrowed slices.
impl Group {
    each_collective!(methods);
}
