//! The mappings of this process.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::ops::Range;

use linux_raw_sys::general::procmap_query_flags::PROCMAP_QUERY_VMA_WRITABLE;
use rustix::io::Errno;

use super::kernel;
use crate::sys::descriptor;

/// One mapping, which the kernel calls a VMA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vma {
    pub pages: Range<usize>,
    /// It has no file, as all shared memory has, so only calls of this process can take its pages.
    pub anonymous: bool,
    pub writable: bool,
}

/// `/proc/self/maps`. It stays open, since the watcher must read it to stop.
#[derive(Debug)]
pub struct Maps(File);

impl Maps {
    pub fn open() -> io::Result<Self> {
        descriptor::lift(File::open("/proc/self/maps")?).map(Self)
    }

    /// Every mapping, in ascending order.
    pub fn all(&mut self) -> impl Iterator<Item = Vma> {
        // The kernel formats as much as is asked for, and a search may end early.
        let text = self.0.rewind().map(|()| BufReader::with_capacity(2048, &self.0));
        let lines = text.into_iter().flat_map(|text| text.split(b'\n')).map_while(Result::ok);
        lines.filter_map(|line| parse(&String::from_utf8_lossy(&line)))
    }

    /// The mappings in which `pages` lie, unless a page lies in none.
    pub fn covering(&mut self, pages: &Range<usize>) -> Option<Vec<Vma>> {
        let (mut found, mut next) = (Vec::new(), pages.start);
        while next < pages.end {
            let vma = match kernel::query_mapping(&self.0, next) {
                Ok(vma) => vma,
                Err(Errno::NOENT) => return None,
                Err(_) => return self.covering_by_text(pages),
            };
            next = vma.vma_end as usize;
            found.push(Vma {
                pages: vma.vma_start as usize..next,
                anonymous: (vma.inode, vma.dev_major, vma.dev_minor) == (0, 0, 0),
                writable: vma.vma_flags & PROCMAP_QUERY_VMA_WRITABLE as u64 != 0,
            });
        }
        Some(found)
    }

    pub(super) fn covering_by_text(&mut self, pages: &Range<usize>) -> Option<Vec<Vma>> {
        let (mut found, mut next) = (Vec::new(), pages.start);
        for vma in self.all().skip_while(|vma| vma.pages.end <= pages.start) {
            next = vma.pages.contains(&next).then_some(vma.pages.end)?;
            found.push(vma);
            if next >= pages.end {
                return Some(found);
            }
        }
        None
    }
}

fn parse(line: &str) -> Option<Vma> {
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let address = |text| usize::from_str_radix(text, 16).ok();
    let (rights, device, inode) = (fields.next()?, fields.nth(1)?, fields.next()?);
    Some(Vma {
        pages: address(start)?..address(end)?,
        // The inode of a System V segment is its id, which may be 0.
        anonymous: (device, inode) == ("00:00", "0"),
        writable: rights.contains('w'),
    })
}
