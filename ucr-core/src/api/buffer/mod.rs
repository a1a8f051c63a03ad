//! What may be sent, and what may be received into.

pub mod page;

use std::any::type_name;
use std::ptr::slice_from_raw_parts_mut;
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::buf::Buf;
use super::plain::Plain;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::memory::Memory;

#[inline(always)]
pub(crate) fn as_bytes<T: Plain>(items: &[T]) -> &[u8] {
    // SAFETY: all bytes of a `Plain` value are initialized.
    unsafe { std::slice::from_raw_parts(items.as_ptr().cast(), size_of_val(items)) }
}

/// The bytes of items that are only going to be read.
pub(crate) fn raw<T: Plain>(items: &[T]) -> *mut [u8] {
    (&raw const *as_bytes(items)).cast_mut()
}

/// The bytes of items that may be written.
pub(crate) fn raw_mut<T: Plain>(items: &mut [T]) -> *mut [u8] {
    slice_from_raw_parts_mut(items.as_mut_ptr().cast(), size_of_val(items))
}

/// The items that these bytes make, if their address and their number allow that.
pub(crate) fn as_items<T: Plain>(bytes: *mut [u8]) -> Result<*mut [T]> {
    let (start, len, size) = (bytes.cast::<T>(), bytes.len(), size_of::<T>());
    let why = if len == 0 {
        return Ok(slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0));
    } else if !len.is_multiple_of(size) {
        format!("that is no multiple of its size, {size}")
    } else if !start.is_aligned() {
        format!("their address is not aligned to {} bytes", align_of::<T>())
    } else {
        return Ok(slice_from_raw_parts_mut(start, len / size));
    };
    let text = format!("{len} bytes are no slice of {}: {why}", type_name::<T>());
    Err(Error::new(ErrorKind::InvalidInput, text))
}

/// # Safety
/// See [`Memory::new`].
#[inline(always)]
pub(crate) unsafe fn source<T: Plain>(items: &[T]) -> Memory {
    // SAFETY: passed on to the caller.
    unsafe { Memory::new(items.as_ptr().cast(), size_of_val(items)) }
}

/// # Safety
/// See [`Memory::new`].
#[inline(always)]
pub(crate) unsafe fn target<T: Plain>(items: &mut [T]) -> Memory {
    // SAFETY: passed on to the caller.
    unsafe { Memory::new(items.as_mut_ptr().cast(), size_of_val(items)) }
}

/// An owned buffer that a request can send from. It comes back with the result.
///
/// To send the same bytes to many peers at once, give each request a clone of a [`Bytes`], an
/// `Arc<Vec<T>>`, an `Arc<[T]>` or an `Arc<Buf>`. Nothing is copied for that.
///
/// # Safety
/// The bytes stay where they are, and unchanged, when the buffer is moved, until it is next used
/// or dropped. That rules out arrays and anything else that holds its bytes inline.
pub unsafe trait SendBuffer: 'static {
    /// The bytes to send.
    fn as_bytes(&self) -> &[u8];

    /// Fails if this process does not have the bytes, as a forked child lacks those of a [`Buf`].
    #[doc(hidden)]
    #[inline(always)]
    fn check_present(&self) -> Result<()> {
        Ok(())
    }
}

/// An owned buffer that a request can write to. It comes back with the result.
///
/// # Safety
/// As for [`SendBuffer`]. Besides, nothing else refers to the bytes of [`room`](Self::room), any
/// values may be written there, and they start with those of `as_bytes`. A
/// [`set_filled`](Self::set_filled) that returns false leaves the room as it is.
pub unsafe trait RecvBuffer: SendBuffer {
    /// Where a message may go. It need not be initialized.
    fn room(&mut self) -> *mut [u8];

    /// Learns that a message has filled the first `len` bytes. False if it cannot hold exactly that.
    ///
    /// # Safety
    /// Those bytes lie within [`room`](Self::room), and are initialized.
    unsafe fn set_filled(&mut self, len: usize) -> bool {
        let _ = len;
        true
    }
}

macro_rules! send_buffers {
    ($([$($generics:tt)*] $buffer:ty, $this:ident => $items:expr;)*) => {$(
        // SAFETY: its bytes are behind a pointer, and it gives out no way to change them meanwhile.
        unsafe impl<$($generics)*> SendBuffer for $buffer {
            #[inline(always)]
            fn as_bytes(&self) -> &[u8] {
                let $this = self;
                as_bytes($items)
            }
        }
    )*};
}
send_buffers! {
    [T: Plain] Vec<T>, items => items;
    [T: Plain] Box<[T]>, items => items;
    [T: Plain] Arc<[T]>, items => items;
    [T: Plain] Rc<[T]>, items => items;
    [T: Plain] Arc<Vec<T>>, items => items;
    [T: Plain] Rc<Vec<T>>, items => items;
    [] Bytes, bytes => &bytes[..];
    [] BytesMut, bytes => &bytes[..];
    [T: Plain] &'static [T], items => items;
    [T: Plain, const N: usize] &'static [T; N], items => &items[..];
    [] String, text => str::as_bytes(text);
    [] &'static str, text => str::as_bytes(text);
}

macro_rules! bufs {
    ($($buffer:ty),*) => {$(
        // SAFETY: as for the other send buffers.
        unsafe impl SendBuffer for $buffer {
            #[inline(always)]
            fn as_bytes(&self) -> &[u8] {
                self
            }

            #[inline(always)]
            fn check_present(&self) -> Result<()> {
                self.check_fork()
            }
        }
    )*};
}
bufs!(Buf, Arc<Buf>, Rc<Buf>);

/// The bytes of an owned buffer.
#[inline(always)]
pub(crate) fn bytes_of(buffer: &impl SendBuffer) -> Result<&[u8]> {
    buffer.check_present().map(|()| buffer.as_bytes())
}

/// A message fills the vector's capacity, and sets its length.
// SAFETY: a vector owns all of its capacity.
unsafe impl<T: Plain> RecvBuffer for Vec<T> {
    #[inline(always)]
    fn room(&mut self) -> *mut [u8] {
        slice_from_raw_parts_mut(self.as_mut_ptr().cast(), self.capacity() * size_of::<T>())
    }

    #[inline(always)]
    unsafe fn set_filled(&mut self, len: usize) -> bool {
        // SAFETY: the caller vouches that these items are within the capacity and initialized.
        unsafe { self.set_len(len / size_of::<T>().max(1)) };
        len.is_multiple_of(size_of::<T>())
    }
}

/// A message fills its capacity, and sets its length.
// SAFETY: it owns all of its capacity, also after a split.
unsafe impl RecvBuffer for BytesMut {
    #[inline]
    fn room(&mut self) -> *mut [u8] {
        // Only the spare capacity of an empty one gives a pointer that is valid for all of it.
        let len = self.len();
        self.clear();
        let room = self.spare_capacity_mut();
        let room = slice_from_raw_parts_mut(room.as_mut_ptr().cast(), room.len());
        // SAFETY: these bytes were initialized, and have not changed.
        unsafe { self.set_len(len) };
        room
    }

    #[inline]
    unsafe fn set_filled(&mut self, len: usize) -> bool {
        // SAFETY: the caller vouches that these bytes are within the capacity and initialized.
        unsafe { self.set_len(len) };
        true
    }
}

// SAFETY: a box owns its items.
unsafe impl<T: Plain> RecvBuffer for Box<[T]> {
    #[inline(always)]
    fn room(&mut self) -> *mut [u8] {
        slice_from_raw_parts_mut(self.as_mut_ptr().cast(), size_of_val::<[T]>(self))
    }
}

// SAFETY: a `Buf` owns its block.
unsafe impl RecvBuffer for Buf {
    #[inline(always)]
    fn room(&mut self) -> *mut [u8] {
        &raw mut **self
    }
}

/// All the room of a buffer.
///
/// # Safety
/// See [`Memory::new`].
#[inline(always)]
pub(crate) unsafe fn room_of(buffer: &mut impl RecvBuffer) -> Memory {
    let room = buffer.room();
    // SAFETY: passed on to the caller.
    unsafe { Memory::new(room.cast(), room.len()) }
}

/// The part of a buffer's room that is initialized.
pub(crate) fn filled_part(buffer: &mut impl RecvBuffer) -> Result<*mut [u8]> {
    let (len, room) = (bytes_of(buffer)?.len(), buffer.room());
    if len == 0 && !room.is_empty() {
        let text = "the buffer has capacity but no length; only a receive fills a capacity, so use vec![0; n]";
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    Ok(slice_from_raw_parts_mut(room.cast(), len))
}
