//! The control messages that two fabrics exchange over their socket.

use super::Transport;
use super::address::{Addresses, Gid, GidKind, Pkey, PortName};
use super::fault::{Cause, Fault};
use super::paths::{Path, PortOffer, Stop};
use crate::reliable::{MAX_CREDITS, Terms};

/// The longest list or text that is sent. The rest is left out.
const MAX_ITEMS: usize = u8::MAX as usize;

/// A side's usable ports, and for each [`Transport`] that none of them offers, the reason.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub ports: Vec<PortOffer>,
    pub lacks: [Option<Fault>; 2],
    /// The most links that it wants to one peer.
    pub max_rails: u8,
}

/// One end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    pub terms: Terms,
    pub gid: u128,
    pub lid: u16,
    pub queue_pair: u32,
    pub mtu: u32,
    /// The most bytes in a packet.
    pub packet: u32,
    /// RDMA reads that it serves at once. Zero if it allows no RDMA.
    pub reads: u8,
    /// Keys that come with this number are valid on the link.
    pub domain: u32,
    /// Its port is reached only by packets with a global header.
    pub needs_header: bool,
}

impl End {
    pub fn is_valid(&self) -> bool {
        let credits = (1..=MAX_CREDITS).contains(&self.terms.credits);
        credits && self.mtu.min(self.packet) >= 256
    }
}

/// The leader numbers the attempts, and a link keeps the number of the attempt that made it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Control<'a> {
    /// The first message of each side.
    Offer(Offer),
    /// From the leader: try this path as this rail. Its ends are named from the follower's side.
    Propose(u32, u8, Path, End),
    /// From the follower: its end is ready.
    Accept(u32, End),
    /// From the leader: full packets went both ways, so this link is in use now.
    Chosen(u32),
    /// From either: the link failed, or could not be made.
    Down(u32, Transport, Fault),
    /// From the leader: no path works, and it has stopped trying.
    Exhausted,
    /// From either: asks whether the peer is running, because the link is silent.
    Probe(u32),
    ProbeReply(u32),
    /// A piece of the stream and its position, while there is no link.
    Data(u64, &'a [u8]),
    /// The stream has arrived up to this position.
    Received(u64),
    /// From the leader: frames go through the socket as they are, while the search goes on.
    Meanwhile,
    /// From the leader, and then from the follower: its frames go into the stream from here on.
    Stream,
}

/// A value with a wire form. Numbers are little-endian, and lists have a count in one byte.
trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn get(input: &mut &[u8]) -> Option<Self>;
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }

            fn get(input: &mut &[u8]) -> Option<Self> {
                Some(Self::from_le_bytes(input.split_off(..size_of::<Self>())?.try_into().ok()?))
            }
        }
    )*};
}

macro_rules! enumerations {
    ($($type:ty: $values:expr),*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.push(*self as u8);
            }

            fn get(input: &mut &[u8]) -> Option<Self> {
                $values.get(usize::from(u8::get(input)?)).copied()
            }
        }
    )*};
}

macro_rules! records {
    ($($type:ty { $($field:ident),* })*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn get(input: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Wire::get(input)?),* })
            }
        }
    )*};
}

numbers!(u8, u16, u32, u64, u128);
enumerations!(bool: [false, true], Transport: Transport::ALL, GidKind: GidKind::ALL, Cause: Cause::ALL);
records! {
    Fault { cause, reason }
    Gid { kind, index, value, prefix }
    Pkey { index, value }
    Addresses { lid, gids, pkeys }
    PortName { device, number }
    PortOffer { name, transports, megabits, cables, distance, place, addresses }
    Offer { ports, lacks, max_rails }
    Stop { port, gid, cables }
    Path { transport, local, remote, kind, partition, megabits, mtu }
    Terms { token, credits, lends }
    End { terms, gid, lid, queue_pair, mtu, packet, reads, domain, needs_header }
}

fn put_list<T: Wire>(items: &[T], out: &mut Vec<u8>) {
    out.push(items.len().min(MAX_ITEMS) as u8);
    items.iter().take(MAX_ITEMS).for_each(|item| item.put(out));
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        put_list(self, out);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        (0..u8::get(input)?).map(|_| T::get(input)).collect()
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        put_list(self.as_slice(), out);
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        Some(Vec::get(input)?.pop())
    }
}

impl<T: Wire> Wire for [T; 2] {
    fn put(&self, out: &mut Vec<u8>) {
        self.iter().for_each(|item| item.put(out));
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        Some([T::get(input)?, T::get(input)?])
    }
}

impl Wire for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_list(self.as_bytes(), out);
    }

    /// A peer's text reaches logs and terminals, so control characters are dropped.
    fn get(input: &mut &[u8]) -> Option<Self> {
        Some(Self::from_utf8_lossy(&Vec::get(input)?).replace(char::is_control, ""))
    }
}

impl<'a> Control<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        macro_rules! put {
            ($($value:expr),*) => {{ $($value.put(&mut out);)* }};
        }
        match self {
            Self::Offer(offer) => put!(0u8, offer),
            Self::Propose(attempt, rail, path, end) => put!(1u8, attempt, rail, path, end),
            Self::Accept(attempt, end) => put!(2u8, attempt, end),
            Self::Chosen(attempt) => put!(3u8, attempt),
            Self::Down(attempt, transport, fault) => put!(4u8, attempt, transport, fault),
            Self::Exhausted => put!(5u8),
            Self::Probe(attempt) => put!(6u8, attempt),
            Self::ProbeReply(attempt) => put!(7u8, attempt),
            Self::Received(position) => put!(8u8, position),
            Self::Data(position, bytes) => {
                put!(9u8, position);
                out.extend_from_slice(bytes);
            }
            Self::Meanwhile => put!(10u8),
            Self::Stream => put!(11u8),
        }
        out
    }

    pub fn decode(mut bytes: &'a [u8]) -> Option<Self> {
        let input = &mut bytes;
        let end = |input: &mut &[u8]| End::get(input).filter(End::is_valid);
        let path = |input: &mut &[u8]| Path::get(input).filter(|path| path.mtu >= 256);
        Some(match u8::get(input)? {
            0 => Self::Offer(Wire::get(input)?),
            1 => Self::Propose(Wire::get(input)?, Wire::get(input)?, path(input)?, end(input)?),
            2 => Self::Accept(Wire::get(input)?, end(input)?),
            3 => Self::Chosen(Wire::get(input)?),
            4 => Self::Down(Wire::get(input)?, Wire::get(input)?, Wire::get(input)?),
            5 => Self::Exhausted,
            6 => Self::Probe(Wire::get(input)?),
            7 => Self::ProbeReply(Wire::get(input)?),
            8 => Self::Received(Wire::get(input)?),
            9 => Self::Data(Wire::get(input)?, bytes),
            10 => Self::Meanwhile,
            11 => Self::Stream,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_the_wire_and_truncated_ones_are_refused() {
        let name = PortName { device: "mlx5_0".into(), number: 1 };
        let (kind, transport) = (GidKind::RoceV1, Transport::Ud);
        let (gids, pkeys) = (
            vec![Gid { kind, index: 3, value: 9, prefix: 120 }],
            vec![Pkey { index: 1, value: 2 }],
        );
        let addresses = Addresses { lid: 4, gids, pkeys };
        let [local, remote] = [1, 2].map(|gid| Stop { port: name.clone(), gid, cables: 2 });
        let path = Path { transport, local, remote, kind, partition: 2, megabits: 5, mtu: 1024 };
        let (transports, distance) = ([false, true], 21);
        let port =
            PortOffer { name, transports, megabits: 5, cables: 2, distance, place: 1, addresses };
        let fault = Fault::new(Cause::Failed, "why");
        let terms = Terms { token: 1, credits: 8, lends: true };
        let end = End {
            terms,
            gid: 9,
            lid: 4,
            queue_pair: 6,
            mtu: 256,
            packet: 512,
            reads: 1,
            domain: 7,
            needs_header: true,
        };
        for message in [
            Control::Offer(Offer {
                ports: vec![port],
                lacks: [Some(fault.clone()), None],
                max_rails: 2,
            }),
            Control::Propose(1, 2, path, end),
            Control::Accept(2, end),
            Control::Chosen(3),
            Control::Down(4, transport, fault),
            Control::Exhausted,
            Control::Probe(5),
            Control::ProbeReply(6),
            Control::Received(7),
            Control::Data(8, &[]),
            Control::Meanwhile,
            Control::Stream,
        ] {
            let bytes = message.encode();
            assert_eq!(Control::decode(&bytes), Some(message));
            assert!((0..bytes.len()).all(|len| Control::decode(&bytes[..len]).is_none()));
        }
        assert_eq!(Control::decode(&Control::Accept(2, End { mtu: 0, ..end }).encode()), None);
    }
}
