//! A rank's business card: its rank, machine and address, which all ranks exchange when they join.

mod crowding;
mod notes;

use std::collections::HashMap;

use siphasher::sip::SipHasher24;
use zerocopy::{FromBytes, IntoBytes};

pub use self::crowding::check_crowding;
use crate::error::{Error, ErrorKind, Result};
use crate::probe::placement::Placement;

/// Every card has this length, so that any allgather can carry it. As text it stays under the 900
/// characters that Slurm's PMI keeps of a value.
pub const CARD_LEN: usize = 440;

/// The bytes of a card that come before its address.
const HEAD_LEN: usize = 38;

/// The largest job. It bounds what a wrong size can make a rank allocate.
pub const MAX_RANKS: usize = 1 << 20;

/// A card as it travels.
pub type CardBytes = [u8; CARD_LEN];

/// A process's rank, and the size of its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Membership {
    pub rank: usize,
    pub size: usize,
}

impl Membership {
    pub const ALONE: Self = Self { rank: 0, size: 1 };

    /// `source` says where the numbers came from.
    pub fn new(rank: usize, size: usize, source: &str) -> Result<Self> {
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(job_error(format!(
                "{source}: a job has 1 to {MAX_RANKS} ranks, not {size}"
            )));
        }
        if rank >= size {
            let last = size - 1;
            return Err(job_error(format!(
                "{source}: rank {rank} is outside a job of size {size}, whose ranks are 0 to {last}"
            )));
        }
        Ok(Self { rank, size })
    }
}

/// The machine that a rank runs on. Zero stands for unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Machine {
    boot_id: u128,
    name_hash: u64,
    /// It follows the address on a card, unless that leaves it no room.
    placement: Placement,
}

impl Machine {
    /// That of the calling thread.
    pub fn new(boot_id: Option<u128>, host_name: Option<&str>) -> Self {
        let name_hash = host_name.map_or(0, |name| SipHasher24::new().hash(name.as_bytes()));
        Self { boot_id: boot_id.unwrap_or(0), name_hash, placement: Placement::find() }
    }

    fn is_known(&self) -> bool {
        self.boot_id != 0 || self.name_hash != 0
    }
}

/// Numbers the machines in order of appearance. The boot id identifies a machine, because
/// containers rename a host and cloned machines share a name. The host name is used only for a rank
/// that could not read its boot id.
pub fn node_map(machines: &[Machine]) -> Vec<usize> {
    let booted = machines.iter().rev().filter(|machine| machine.boot_id != 0);
    let boot_by_name: HashMap<_, _> = booted.map(|it| (it.name_hash, it.boot_id)).collect();
    let mut nodes = HashMap::new();
    let node = |machine: &Machine| {
        let identity = match machine.boot_id {
            0 => boot_by_name.get(&machine.name_hash).copied().ok_or(machine.name_hash),
            known => Ok(known),
        };
        let next = nodes.len();
        *nodes.entry(identity).or_insert(next)
    };
    machines.iter().map(node).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card<'a> {
    pub membership: Membership,
    /// Tells apart the jobs that one worker joins.
    pub serial: u32,
    pub machine: Machine,
    pub address: &'a [u8],
}

impl<'a> Card<'a> {
    /// The bytes that it takes, with its placement.
    fn len(&self) -> usize {
        HEAD_LEN + self.address.len() + size_of::<Placement>()
    }

    pub fn encode(&self) -> Result<CardBytes> {
        let fields: [&[u8]; 7] = [
            &(self.membership.rank as u32).to_le_bytes(),
            &(self.membership.size as u32).to_le_bytes(),
            &self.serial.to_le_bytes(),
            &self.machine.boot_id.to_le_bytes(),
            &self.machine.name_hash.to_le_bytes(),
            &(self.address.len() as u16).to_le_bytes(),
            self.address,
        ];
        let used = fields.concat();
        let mut bytes = [0; CARD_LEN];
        let room = bytes.get_mut(..used.len());
        room.ok_or_else(|| job_error("the worker's address is too long to exchange"))?
            .copy_from_slice(&used);
        _ = self.machine.placement.write_to_prefix(&mut bytes[used.len()..]);
        Ok(bytes)
    }

    pub fn decode(mut bytes: &'a [u8]) -> Option<Self> {
        let rank = u32::from_le_bytes(take(&mut bytes)?) as usize;
        let size = u32::from_le_bytes(take(&mut bytes)?) as usize;
        let serial = u32::from_le_bytes(take(&mut bytes)?);
        let boot_id = u128::from_le_bytes(take(&mut bytes)?);
        let name_hash = u64::from_le_bytes(take(&mut bytes)?);
        let len = u16::from_le_bytes(take(&mut bytes)?);
        let (address, rest) = bytes.split_at_checked(len.into())?;
        let placement = Placement::read_from_prefix(rest).map(|(it, _)| it).unwrap_or_default();
        let machine = Machine { boot_id, name_hash, placement };
        (rank < size).then_some(Self {
            membership: Membership { rank, size },
            serial,
            machine,
            address,
        })
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// Reads the gathered cards, and checks that they form the job which `mine` describes.
pub fn read_table<'a>(table: &'a [u8], mine: &Card<'_>) -> Result<Vec<Card<'a>>> {
    let read = |(place, bytes)| {
        let card = Card::decode(bytes).ok_or_else(|| {
            job_error(format!("the exchange delivered nothing for rank {place}")).with_rank(place)
        })?;
        if card.membership.size != mine.membership.size {
            return Err(sizes_disagree(mine.membership, card.membership));
        }
        if card.membership.rank != place {
            return Err(job_error(format!(
                "the exchange put rank {} in the place of rank {place}: either two processes \
                 have one rank, or it does not gather in rank order",
                card.membership.rank
            ))
            .with_rank(place));
        }
        // A long address leaves the placement out, so both are compared as they travel.
        if place == mine.membership.rank && Some(card) != Card::decode(&mine.encode()?) {
            return Err(duplicate(place));
        }
        Ok(card)
    };
    table.chunks(CARD_LEN).enumerate().map(read).collect()
}

pub fn job_error(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::Job, text)
}

pub fn duplicate(rank: usize) -> Error {
    job_error(format!(
        "duplicate rank: two processes joined as rank {rank}; give each its own rank, and each \
         job its own MASTER_PORT or UCR_ROOT"
    ))
    .with_rank(rank)
}

pub fn sizes_disagree(one: Membership, other: Membership) -> Error {
    job_error(format!(
        "the job's sizes disagree: rank {} was given size {}, and rank {} size {}",
        one.rank, one.size, other.rank, other.size
    ))
    .with_rank(other.rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_follow_the_boot_id_and_names_place_only_ranks_without_one() {
        let machines = [
            (None, "a"),
            (Some(1), "a"),
            (Some(1), "container"),
            (Some(2), "a"),
            (None, "b"),
            (None, "c"),
            (None, "b"),
        ];
        let machines = machines.map(|(boot_id, name)| Machine::new(boot_id, Some(name)));
        assert_eq!(node_map(&machines), [0, 0, 0, 1, 2, 3, 2]);
    }

    #[test]
    fn a_card_keeps_its_format() {
        let machine = Machine {
            boot_id: 4,
            name_hash: 5,
            placement: Placement { remoteness: 6, ..Placement::default() },
        };
        let card = Card {
            membership: Membership { rank: 1, size: 2 },
            serial: 3,
            machine,
            address: b"\xaa",
        };
        let bytes = card.encode().unwrap();
        let golden = "010000000200000003000000040000000000000000000000000000000500000000000000\
                      0100aa00";
        assert_eq!(hex::encode(&bytes[..40]), golden);
        assert_eq!((Card::decode(&bytes), bytes[card.len() - 1]), (Some(card), 6));
        let longest = Card { address: &[7; 400], ..card };
        let alone = Card { membership: Membership::ALONE, ..longest };
        assert_eq!(read_table(&alone.encode().unwrap(), &alone).unwrap()[0].address, [7; 400]);
    }
}
