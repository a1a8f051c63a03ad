//! Turning what the engine reports into a request's result.

use std::mem;

use super::buffer::RecvBuffer;
use super::worker::Worker;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::id::OpId;
use crate::proto::ops::{Outcome, Received};

type Convert<T, B> = fn(&mut B, &mut Outcome, &Worker) -> Result<T>;

/// A buffer's [`RecvBuffer::set_filled`].
type Fill<B> = unsafe fn(&mut B, usize) -> bool;

pub(super) struct Finish<T, B>(Way<Fill<B>, Convert<T, B>>);

/// With the first two, the result is `()` or `Received`.
#[derive(Clone, Copy)]
enum Way<F, C> {
    /// It needs no call, which would force the request out of registers.
    Plain,
    Filling(F),
    Converting(C),
}

// Deriving would ask the same of `T` and `B`.
impl<T, B> Copy for Finish<T, B> {}

impl<T, B> Clone for Finish<T, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Finish<(), B> {
    pub const NOTHING: Self = Self(Way::Plain);
}

impl<B> Finish<Received, B> {
    pub const MESSAGE: Self = Self(Way::Plain);
}

impl<B: RecvBuffer> Finish<Received, B> {
    /// For a receive into the buffer's room.
    pub const FILLED: Self = Self(Way::Filling(B::set_filled));
}

impl<T, B> Finish<T, B> {
    #[inline(always)]
    pub fn with(convert: Convert<T, B>) -> Self {
        Self(Way::Converting(convert))
    }

    /// The result of a success, if that needs no call.
    #[inline(always)]
    pub fn plain(self, received: Received) -> Option<T> {
        // SAFETY: by the rule of `Way`.
        matches!(self.0, Way::Plain).then(|| unsafe { mem::transmute_copy(&received) })
    }

    /// The same for a receive that has simply succeeded, which it frees. Going through
    /// [`Self::plain`] would put the result on the stack, and cost a fifth of the message rate.
    #[inline(always)]
    pub fn release_plain(self, worker: &Worker, id: OpId) -> Option<T> {
        if !matches!(self.0, Way::Plain) || size_of::<T>() == 0 {
            return None;
        }
        let received = worker.release_plain(id)?.copied();
        // SAFETY: by the rule of `Way`.
        Some(unsafe { mem::transmute_copy(&received) })
    }

    /// Frees a receive that has simply succeeded, and leaves any other operation alone. An [`Outcome`]
    /// is copied through the stack, which would take longer than a short message's receive.
    #[inline(always)]
    pub fn release_filled(self, worker: &Worker, id: OpId, buffer: &mut B) -> Option<Result<T>> {
        let fill = match self.0 {
            Way::Plain => None,
            Way::Filling(fill) => Some(fill),
            Way::Converting(_) => return None,
        };
        let received = worker.release_plain(id)?.copied();
        // SAFETY: the receive has written that many bytes of the room.
        if fill.is_some_and(|fill| !unsafe { fill(buffer, received.len) }) {
            return Some(Err(ragged(received.len)));
        }
        // SAFETY: by the rule of `Way`.
        Some(Ok(unsafe { mem::transmute_copy(&received) }))
    }

    /// Frees any operation that is done.
    #[inline(always)]
    pub fn release_any(self, worker: &Worker, id: OpId, buffer: &mut B) -> Result<T> {
        // The operation may still be using the buffer, which that panic leaks.
        let outcome = worker.release(id).inspect_err(|error| worker.assert_forked(error))?;
        self.apply(buffer, outcome, worker)
    }

    #[inline(always)]
    pub fn apply(self, buffer: &mut B, mut outcome: Outcome, worker: &Worker) -> Result<T> {
        let received = match self.0 {
            Way::Plain => outcome.result()?,
            Way::Filling(fill) => filled(buffer, &mut outcome, fill)?,
            Way::Converting(convert) => return convert(buffer, &mut outcome, worker),
        };
        // SAFETY: by the rule of `Way`.
        Ok(unsafe { mem::transmute_copy(&received) })
    }
}

/// Tells the buffer of a receive how much of it was filled.
pub(super) fn filled<B>(buffer: &mut B, outcome: &mut Outcome, fill: Fill<B>) -> Result<Received> {
    let result = outcome.result();
    let len = match &result {
        Ok(received) => received.len,
        Err(error) if matches!(error.kind(), ErrorKind::Truncated { .. }) => outcome.filled,
        Err(_) => return result,
    };
    // SAFETY: the receive has written that many bytes of the room.
    if unsafe { fill(buffer, len) } || result.is_err() { result } else { Err(ragged(len)) }
}

#[cold]
fn ragged(len: usize) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format!("a message of {len} bytes is not a whole number of the buffer's items"),
    )
}

/// The `product` of an operation that has succeeded.
pub(super) fn product<T: 'static>(outcome: &mut Outcome) -> Result<T> {
    outcome.result()?;
    let product = outcome.product.take().and_then(|product| product.downcast().ok());
    product
        .map(|product| *product)
        .ok_or_else(|| Error::new(ErrorKind::Protocol, "the peer gave the wrong kind of answer"))
}
