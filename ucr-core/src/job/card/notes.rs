//! Short notes that travel with the cards, and so arrive even from ranks that no lane reaches.

use zerocopy::IntoBytes;

use super::{CARD_LEN, Card, CardBytes};
use crate::job::Job;
use crate::{Result, Worker};

impl Job {
    /// Like [`join`](Self::join), and also returns each rank's `note`, in the order of the ranks.
    ///
    /// The launcher carries the notes, so they arrive even from ranks that cannot be reached. A note
    /// has the room that its worker's address leaves of 380 bytes, which is more than 200 on a host
    /// with few IP addresses. One that does not fit arrives empty.
    ///
    /// ```
    /// # use ucr_core as ucr;
    /// let worker = ucr::Context::new()?.worker()?;
    /// let (job, notes) = ucr::Job::join_with_note(&worker, b"version 3")?;
    /// assert_eq!(notes[job.rank()], b"version 3");
    /// # Ok::<(), ucr::Error>(())
    /// ```
    pub fn join_with_note(worker: &Worker, note: &[u8]) -> Result<(Self, Vec<Vec<u8>>)> {
        let (job, table) = Self::launch(worker, |card| encode(card, note))?;
        Ok((
            job,
            table.chunks(CARD_LEN).map(|card| note_of(card).unwrap_or_default().into()).collect(),
        ))
    }
}

fn encode(card: &Card<'_>, note: &[u8]) -> Result<CardBytes> {
    let mut bytes = card.encode()?;
    let framed = [(note.len() as u16).to_le().as_bytes(), note].concat();
    if let Some(room) = bytes.get_mut(card.len()..card.len() + framed.len()) {
        room.copy_from_slice(&framed);
    }
    Ok(bytes)
}

fn note_of(bytes: &[u8]) -> Option<&[u8]> {
    let (len, rest) = bytes.get(Card::decode(bytes)?.len()..)?.split_first_chunk()?;
    rest.get(..u16::from_le_bytes(*len).into())
}
