//! Every frame that passes between connected peers, and the one place where they are parsed.
//!
//! A frame's first field travels in its header's word. The others follow in the payload, packed and
//! little-endian, and whatever a frame carries besides comes after them.

use smallvec::SmallVec;
use ucr_transports::bulk::{Invitation, Obstacle};
use ucr_transports::frame::{DIVISIBLE, Frame, Header};
use ucr_transports::lane::Violation;
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::id::{OpId, Space, WorkerId};

/// What handling a frame returns. A violation fails the peer that sent it.
pub type Handled = Result<(), Violation>;

/// A value that a frame can carry.
trait Field: Sized {
    type Layout: FromBytes + IntoBytes + Immutable;
    fn encode(self) -> Self::Layout;
    fn decode(layout: Self::Layout) -> Option<Self>;
}

macro_rules! fields {
    ($($type:ty as $layout:ty: $encode:expr, $decode:expr;)*) => {$(
        impl Field for $type {
            type Layout = $layout;

            #[inline]
            fn encode(self) -> $layout {
                ($encode)(self)
            }

            #[inline]
            fn decode(layout: $layout) -> Option<Self> {
                ($decode)(layout)
            }
        }
    )*};
}

fields! {
    u8 as u8: u8::from, Some;
    u32 as U32: U32::new, |it: U32| Some(it.get());
    u64 as U64: U64::new, |it: U64| Some(it.get());
    u128 as U128: U128::new, |it: U128| Some(it.get());
    usize as U64: |it| U64::new(it as u64), |it: U64| it.get().try_into().ok();
    bool as u8: u8::from, |it| Some(it != 0);
    OpId as U64: |it: OpId| U64::new(it.0), |it: U64| Some(OpId(it.get()));
    WorkerId as U64: |it: WorkerId| U64::new(it.0), |it: U64| Some(WorkerId(it.get()));
    Space as u8: |it| it as u8, |it| Some(Space::from_bits(it));
    Failure as u8: |it| it as u8, |it| Failure::ALL.into_iter().find(|&known| known as u8 == it);
    Option<Obstacle> as u8:
        |it: Option<Obstacle>| it.map_or(0, |it| it as u8), |it| Some(Obstacle::from_code(it));
    Invitation as [U64; 3]:
        |it: Invitation| it.0.map(U64::new), |it: [U64; 3]| Some(Invitation(it.map(U64::get)));
}

/// Why an operation of the frame's receiver has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The message was withdrawn.
    Withdrawn = 1,
    /// The receiver dropped the message unread.
    Refused = 2,
    /// The key does not open a window for this access.
    Denied = 3,
    /// The window's owner holds the bytes as a slice.
    Borrowed = 4,
}

impl Failure {
    const ALL: [Self; 4] = [Self::Withdrawn, Self::Refused, Self::Denied, Self::Borrowed];
}

/// A frame's header and fields, ready for a lane.
pub struct Encoded {
    pub header: Header,
    pub fields: SmallVec<[u8; 64]>,
}

impl Encoded {
    /// Appends what the frame carries after its fields.
    #[inline]
    pub fn followed_by(mut self, bytes: &[u8]) -> Self {
        if !bytes.is_empty() {
            self.fields.extend_from_slice(bytes);
        }
        self
    }
}

macro_rules! frames {
    ($($(#[$doc:meta])* $name:ident = $kind:literal {
        $(#[$word_doc:meta])* $word:ident: $word_type:ty,
        $($(#[$field_doc:meta])* $field:ident: $type:ty,)*
    })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug)]
            pub struct $name {
                $(#[$word_doc])* pub $word: $word_type,
                $($(#[$field_doc])* pub $field: $type,)*
            }

            const _: () = {
                #[derive(FromBytes, IntoBytes, Immutable)]
                #[repr(C, packed)]
                struct Layout {
                    $($field: <$type as Field>::Layout,)*
                }

                impl $name {
                    fn parse(frame: &mut Frame) -> Option<Self> {
                        let mut layout = Layout::new_zeroed();
                        frame.take_exactly(layout.as_mut_bytes()).then_some(())?;
                        let $word = Field::decode(U64::new(frame.header.word))?;
                        Some(Self { $word, $($field: Field::decode(layout.$field)?,)* })
                    }
                }

                impl From<$name> for Encoded {
                    #[inline]
                    fn from(frame: $name) -> Self {
                        let layout = Layout { $($field: frame.$field.encode(),)* };
                        let header = Header::new($kind, frame.$word.encode().get());
                        Self { header, fields: SmallVec::from_slice(layout.as_bytes()) }
                    }
                }
            };
        )*

        /// Any frame but an [`Eager`], which the reader tells apart first.
        #[derive(Clone, Copy, Debug)]
        pub enum Parsed {
            Data(Data),
            $($name($name),)*
        }

        impl Parsed {
            /// Takes a frame's fields, and leaves what follows them.
            #[inline(always)]
            pub fn of(frame: &mut Frame) -> Result<Self, Violation> {
                match frame.header.kind {
                    DIVISIBLE => Data::of(frame.header).map(Self::Data),
                    $($kind => $name::parse(frame).map(Self::$name),)*
                    _ => return Err(Violation("a frame is of an unknown kind")),
                }
                .ok_or(Violation("a frame is malformed"))
            }
        }
    };
}

/// A whole message: an active message's header, and the payload. It fits in a frame's header.
#[derive(Clone, Copy, Debug)]
pub struct Eager {
    pub space: Space,
    pub tag: u64,
}

impl Eager {
    const KIND: u8 = 1;

    #[inline(always)]
    pub fn header(self) -> Header {
        Header { kind: Self::KIND, flags: self.space as u8, word: self.tag }
    }

    #[inline(always)]
    pub fn of(header: Header) -> Option<Self> {
        (header.kind == Self::KIND)
            .then(|| Self { space: Space::from_bits(header.flags), tag: header.word })
    }
}

/// The next bytes of a payload. A lane may deliver them in pieces, so it fits in a frame's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// Those that this get has asked for.
    OfGet(OpId),
    /// Those that this receive has asked for.
    OfMessage(OpId),
    /// Those of the message that the last [`Begin`] has begun.
    Unasked,
}

impl Data {
    pub fn header(self) -> Header {
        let (flags, OpId(word)) = match self {
            Self::OfGet(get) => (0, get),
            Self::OfMessage(receive) => (1, receive),
            Self::Unasked => (2, OpId(0)),
        };
        Header { kind: DIVISIBLE, flags, word }
    }

    pub fn of(header: Header) -> Option<Self> {
        let id = OpId(header.word);
        [Self::OfGet(id), Self::OfMessage(id), Self::Unasked]
            .get(usize::from(header.flags))
            .copied()
    }
}

impl Fetch {
    /// Ends a send whose bytes have all come in frames.
    pub fn nothing(send: OpId, receive: OpId) -> Self {
        Self { send, receive, start: 0, end: 0, read: 0, method: 0, is_tentative: false }
    }
}

frames! {
    /// An eager message that spans frames. An active message's header follows.
    Begin = 2 {
        tag: u64,
        len: usize,
        space: Space,
    }
    /// The message that has begun will not be finished.
    Cut = 3 {
        /// How many of its bytes have been sent.
        sent: usize,
        /// Its sender has cancelled it, and so does not expect a receive to fail in its place.
        cancelled: bool,
    }
    /// A message whose payload waits at the sender. An active message's header follows, then the descriptions.
    Announce = 4 {
        tag: u64,
        send: OpId,
        len: usize,
        space: Space,
        /// The sender can help to copy it.
        helps: bool,
        /// The payload follows in place of the descriptions. The send still waits for a [`Fetch`].
        is_carried: bool,
    }
    /// The receiver invites the sender to share the copying.
    Invite = 5 {
        send: OpId,
        receive: OpId,
        len: usize,
        /// The lengths of the first chunk, and of each later one.
        first: u32,
        later: u32,
        invitation: Invitation,
    }
    /// The sender says how far it has got with that.
    Written = 6 {
        receive: OpId,
        /// All from this offset on is written.
        from: usize,
        /// The bulk method's code for a write that has failed, or 0.
        failure: u32,
        is_last: bool,
        /// The sender will take [`Copied`] as the end of the send.
        accepts_copied: bool,
    }
    /// The receiver has copied all that the sender has not taken, and awaits its report. Both sides so
    /// finish one frame after the later of them.
    Copied = 28 {
        send: OpId,
        /// As in [`Fetch`].
        read: usize,
        method: u8,
    }
    /// The receiver has all of the payload but a range, which it asks for in [`Data`] frames. If the
    /// range is empty, the send is done.
    Fetch = 7 {
        send: OpId,
        receive: OpId,
        start: usize,
        end: usize,
        /// The bytes that the receiver has copied, and the id of the bulk method that it used.
        read: usize,
        method: u8,
        /// The send is not done after the range either, since the receive may yet be rewound.
        is_tentative: bool,
    }
    /// The receive of an announced message has given up, and the next one will start again.
    Rewind = 29 {
        send: OpId,
    }
    /// The sender asks to have an announcement back.
    Withdraw = 8 {
        send: OpId,
    }
    /// The sender waits for this announced message at the end of a scope.
    Awaited = 9 {
        send: OpId,
    }
    /// An operation of the frame's receiver has failed.
    Failed = 10 {
        op: OpId,
        why: Failure,
    }

    /// The frame's receiver may send this much more.
    Credit = 11 {
        bytes: usize,
        announcements: usize,
        /// It answers a [`CreditWanted`].
        is_answer: bool,
    }
    /// The sender's next message costs this much, which it does not have.
    CreditWanted = 12 {
        bytes: usize,
        announcements: usize,
    }
    /// The receiver's budget is short, so it wants unused credit back.
    CreditRecall = 13 {
        /// The announcements that the sender should keep.
        keep: usize,
    }
    /// The answer to that.
    CreditReturn = 14 {
        bytes: usize,
        announcements: usize,
    }

    /// Says how much the sender's worker has taken.
    Receipt = 15 {
        taken: u64,
        /// The same is asked of the frame's receiver.
        asks: bool,
    }
    /// The sender has finished all its operations and starts no more. It is a [`Receipt`] too.
    Bye = 16 {
        taken: u64,
        /// Its worker is being dropped.
        worker_ends: bool,
        /// It has not finished its operations after all, and will not.
        aborts: bool,
    }
    /// An operation of the sender has failed because this rank of its job has ended.
    Blame = 17 {
        culprit: WorkerId,
        /// It has died, as against having left.
        died: bool,
    }
    /// The sender is a rank that ends its job.
    JobAbort = 18 {
        exit_code: u64,
    }

    /// Presents a window's key.
    Open = 19 {
        op: OpId,
        key: u128,
    }
    /// Says how to reach that window. Its descriptions follow, and its file may come with it.
    Opened = 20 {
        op: OpId,
        len: usize,
        access: u8,
        /// The file has been sent. An origin that has no descriptor to spare does not get it.
        has_file: bool,
        /// Why it has not been, although this peer may map the window.
        obstacle: Option<Obstacle>,
    }
    /// A window has new pages, whose file may come with it.
    Relocated = 21 {
        /// The owner's steps of moving windows so far.
        steps: u64,
        key: u128,
    }
    /// Bytes for a window, which follow.
    Put = 22 {
        op: OpId,
        key: u128,
        offset: usize,
        is_last: bool,
        /// The put gets a [`Reply`] or a [`Failed`]. Otherwise it is only counted.
        wants_reply: bool,
    }
    /// Asks for ranges of a window in [`Data`] frames. A [`GetRange`] follows for each.
    Get = 23 {
        op: OpId,
        key: u128,
    }
    /// An atomic operation on a window.
    Update = 24 {
        op: OpId,
        key: u128,
        offset: usize,
        operand: u64,
        expected: u64,
        operation: u8,
        width: u8,
    }
    /// A put or an atomic operation has taken effect.
    Reply = 25 {
        op: OpId,
        /// An atomic operation's old value.
        value: u64,
    }
    /// Asks what has become of the puts without a reply since the last such frame.
    CountPuts = 26 {
        /// How many those were.
        sent: u64,
    }
    /// The answer to that.
    PutsCounted = 27 {
        /// How many of them have not taken effect whole.
        denied: u64,
    }
}

/// One range of a [`Get`].
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct GetRange {
    pub offset: U64,
    pub len: U64,
}

impl GetRange {
    pub fn parse(frame: &mut Frame) -> Result<Self, Violation> {
        let mut range = Self::new_zeroed();
        let is_whole = frame.take_exactly(range.as_mut_bytes());
        is_whole.then_some(range).ok_or(Violation("a frame is malformed"))
    }
}
