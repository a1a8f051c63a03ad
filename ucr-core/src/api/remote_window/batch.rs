//! Many pieces with one completion: blocks of one buffer, or pages that are buffers of their own.

use std::ptr::slice_from_raw_parts_mut;

use super::RemoteWindow;
use crate::api::buffer::{self, RecvBuffer, SendBuffer};
use crate::api::finish::Finish;
use crate::api::request::Request;
use crate::error::{Error, ErrorKind, Result};
use crate::proto::memory::Memory;
use crate::proto::ops::Started;
use crate::proto::rma::access::{Action, Block, MAX_BLOCKS, check_range};

fn check_count(count: usize) -> Result<()> {
    if count > MAX_BLOCKS {
        let text = format!("a batch has at most {MAX_BLOCKS} blocks, not {count}");
        return Err(Error::new(ErrorKind::InvalidInput, text));
    }
    Ok(())
}

impl RemoteWindow {
    /// Starts an operation on pieces, each of which is an offset in the window and local bytes.
    ///
    /// # Safety
    /// As for [`Memory::new`], for each piece. The offsets have been checked.
    unsafe fn start_pieces(
        &self,
        action: Action,
        pieces: impl Iterator<Item = (usize, *mut [u8])> + Clone,
    ) -> Result<Started> {
        let pieces = pieces.filter(|(_, local)| !local.is_empty());
        let ranges: Vec<_> = pieces.clone().map(|(offset, local)| (offset, local.len())).collect();
        // SAFETY: passed on to the caller.
        self.submit(action, &ranges, unsafe { Memory::scattered(pieces.map(|(_, local)| local)) })
    }

    /// # Safety
    /// As for [`Memory::new`], for `local`.
    pub(in crate::api) unsafe fn start_batch(
        &self,
        action: Action,
        blocks: &[Block],
        local: *mut [u8],
    ) -> Result<Started> {
        check_count(blocks.len())?;
        for block in blocks {
            check_range(block.remote, block.len, self.len())?;
            let outside = |_| {
                let text = format!("{block:?} lies outside a buffer of {} bytes", local.len());
                Error::new(ErrorKind::InvalidInput, text)
            };
            check_range(block.local, block.len, local.len()).map_err(outside)?;
        }
        let piece = |block: &Block| {
            let start = local.cast::<u8>().wrapping_add(block.local);
            (block.remote, slice_from_raw_parts_mut(start, block.len))
        };
        // SAFETY: each piece lies in `local`, and has been checked.
        unsafe { self.start_pieces(action, blocks.iter().map(piece)) }
    }

    /// # Safety
    /// As for [`Memory::new`], for each page.
    pub(in crate::api) unsafe fn start_pages(
        &self,
        action: Action,
        offsets: &[usize],
        pages: impl ExactSizeIterator<Item = Result<*mut [u8]>>,
    ) -> Result<Started> {
        if offsets.len() != pages.len() {
            let (offsets, pages) = (offsets.len(), pages.len());
            let text = format!("a batch needs one offset for each page, not {offsets} for {pages}");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        check_count(pages.len())?;
        let piece = |(&offset, page): (&usize, Result<*mut [u8]>)| {
            page.and_then(|page| {
                check_range(offset, page.len(), self.len()).map(|()| (offset, page))
            })
        };
        let pieces = offsets.iter().zip(pages).map(piece).collect::<Result<Vec<_>>>()?;
        // SAFETY: the offsets have been checked, and the caller vouches for the pages.
        unsafe { self.start_pieces(action, pieces.iter().copied()) }
    }

    /// Starts to put up to 65,536 blocks of `buffer`, with one completion.
    pub fn iput_batch<B: SendBuffer>(&self, blocks: &[Block], buffer: B) -> Request<(), B> {
        // SAFETY: by `SendBuffer`'s contract; a put only reads.
        unsafe {
            self.endpoint.request(buffer, Finish::NOTHING, |buffer| {
                self.start_batch(Action::Put, blocks, buffer::raw(buffer::bytes_of(buffer)?))
            })
        }
    }

    /// Starts to get up to 65,536 blocks into `buffer`, with one completion.
    pub fn iget_batch<B: RecvBuffer>(&self, blocks: &[Block], buffer: B) -> Request<(), B> {
        // SAFETY: by `RecvBuffer`'s contract.
        unsafe {
            self.endpoint.request(buffer, Finish::NOTHING, |buffer| {
                self.start_batch(Action::Get, blocks, buffer::filled_part(buffer)?)
            })
        }
    }

    /// Starts to put each of up to 65,536 `pages` at its offset, with one completion.
    pub fn iput_pages<B: SendBuffer>(
        &self,
        offsets: &[usize],
        pages: Vec<B>,
    ) -> Request<(), Vec<B>> {
        // SAFETY: a vector owns its items.
        unsafe { self.put_listed(offsets, pages) }
    }

    /// Starts to fill each of up to 65,536 `pages` from its offset, with one completion.
    ///
    /// The pages are any owned buffers, such as the [`Page`](crate::Page)s of a pool whose other pages
    /// stay in use meanwhile. They come back in the same order, on an error too.
    pub fn iget_pages<B: RecvBuffer>(
        &self,
        offsets: &[usize],
        pages: Vec<B>,
    ) -> Request<(), Vec<B>> {
        // SAFETY: a vector owns its items.
        unsafe { self.get_listed(offsets, pages) }
    }

    /// # Safety
    /// The list keeps its pages, unused, until it is next used or dropped.
    pub(crate) unsafe fn put_listed<B: SendBuffer, L: AsMut<[B]> + 'static>(
        &self,
        offsets: &[usize],
        list: L,
    ) -> Request<(), L> {
        // SAFETY: by this function's and `SendBuffer`'s contracts; a put only reads.
        unsafe {
            self.endpoint.request(list, Finish::NOTHING, |list| {
                let pages =
                    list.as_mut().iter().map(|page| buffer::bytes_of(page).map(buffer::raw));
                self.start_pages(Action::Put, offsets, pages)
            })
        }
    }

    /// # Safety
    /// As for [`Self::put_listed`].
    pub(crate) unsafe fn get_listed<B: RecvBuffer, L: AsMut<[B]> + 'static>(
        &self,
        offsets: &[usize],
        list: L,
    ) -> Request<(), L> {
        // SAFETY: by this function's and `RecvBuffer`'s contracts.
        unsafe {
            self.endpoint.request(list, Finish::NOTHING, |list| {
                self.start_pages(
                    Action::Get,
                    offsets,
                    list.as_mut().iter_mut().map(buffer::filled_part),
                )
            })
        }
    }
}
