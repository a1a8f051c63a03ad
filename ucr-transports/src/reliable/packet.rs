//! What every packet begins with.

/// The header of a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Packet {
    /// Names the receiving end of the path, and is hard to guess, so that only the peer can send to
    /// that end.
    pub token: u64,
    /// Where in the stream the bytes belong.
    pub position: u64,
    /// This packet's number, if it is [`Self::NUMBERED`].
    pub sequence: u32,
    /// The first number that the sender of this packet still lacks.
    pub expected: u32,
    /// Bit `n` says that packet `expected + n` has arrived.
    pub beyond: u32,
    /// Any of [`Self::NUMBERED`], [`Self::ASKS`], [`Self::PADDED`] and [`Self::STARVED`].
    pub flags: u16,
    /// How many numbered packets may be in flight to the sender of this one.
    pub credits: u16,
}

impl Packet {
    /// Bytes that it takes on the wire.
    pub const LEN: usize = 32;
    /// It has a sequence number and took a credit. Otherwise it is a bare acknowledgement.
    pub const NUMBERED: u16 = 1;
    /// The sender wants an acknowledgement at once.
    pub const ASKS: u16 = 2;
    /// The bytes are filler, which proves that a packet of full size gets through.
    pub const PADDED: u16 = 4;
    /// It has taken its sender's last credit.
    pub const STARVED: u16 = 8;

    /// Whether `flag` is set.
    pub fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    /// The wire form.
    pub fn encode(&self) -> [u8; Self::LEN] {
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let numbers = pair(self.sequence, self.expected);
        let bits = pair(self.beyond, u32::from(self.flags) | u32::from(self.credits) << 16);
        let words = [self.token, self.position, numbers, bits];
        let mut bytes = [0; Self::LEN];
        bytes.copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        bytes
    }

    /// Splits a packet into its header and its bytes.
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (header, rest) = bytes.split_at_checked(Self::LEN)?;
        let [token, position, numbers, bits] =
            header.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
        let (sequence, expected) = (numbers as u32, (numbers >> 32) as u32);
        let (beyond, flags, credits) = (bits as u32, (bits >> 32) as u16, (bits >> 48) as u16);
        Some((Self { token, position, sequence, expected, beyond, flags, credits }, rest))
    }
}
