//! Samples of the formats. Later releases must read the address and the key, so never edit those.

use ucr_transports::frame::Header;

use super::address::Address;
use super::auth;
use super::message::{Hello, Invitation, Message, Profile, Trial, Why};
use super::network::gauge::End;
use crate::Key;
use crate::lane::LaneSet;
use crate::probe::Facts;
use crate::proto::credit::Cost;
use crate::proto::id::WorkerId;
use crate::select::Attach;

const SECRET: u128 = 0x2f2e_2d2c_2b2a_2928_2726_2524_2322_2120;
const HELLO: Hello = Hello { target: 1, dialer: WorkerId(2), nonce: 3 };

#[test]
fn an_address_stays_readable() {
    let text = "75637241011122334455667788202122232425262728292a2b2c2d2e2f3f0900\
             000000000000581b04c00002010620010db800000000000000000000000168b2\
             ffed";
    let address = Address {
        id: WorkerId(0x8877_6655_4433_2211),
        secret: SECRET,
        lanes: 0x3f,
        network: 9,
        port: 7000,
        targets: ["192.0.2.1:7000", "[2001:db8::1]:7000"].map(|it| it.parse().unwrap()).into(),
    };
    assert_eq!(text.parse::<Address>().unwrap(), address);
    assert_eq!(address.to_string(), text);

    let text = "75637241011122334455667788202122232425262728292a2b2c2d2e2f3f0900\
             000000000000581b05c0000201401f0720010db8000000000000000000000001\
             401fd4ee08f1";
    let targets = ["192.0.2.1:8000", "[2001:db8::1]:8000"].map(|it| it.parse().unwrap()).into();
    let forwarded = Address { targets, ..address };
    assert_eq!((forwarded.to_string(), text.parse().ok()), (text.into(), Some(forwarded)));
}

#[test]
fn a_key_stays_readable() {
    let text = "7563724b01202122232425262728292a2b2c2d2e2ff97417e6";
    assert_eq!(text.parse::<Key>().unwrap().to_string(), text);
}

#[test]
fn handshake_messages_change_only_with_the_wire_version() {
    let facts = Facts {
        host_name: Some("node".into()),
        boot_id: Some(7),
        uid: Some(1000),
        user_namespace: Some(8),
        ptrace_scope: Some(1),
        seccomp_mode: Some(2),
        dumpable: Some(true),
        ..Facts::default()
    };
    let (lanes, credit) = (LaneSet(0x27), Cost { bytes: 2, announcements: 3 });
    let profile = Profile {
        session: 1,
        lanes,
        credit,
        beacon: (4, 5),
        barrier: true,
        has_called_in_vain: true,
        segment_errno: 6,
        facts,
    };
    let (welcome, mac) = auth::welcome(SECRET, &HELLO, 4);
    let trial = |attach| Trial { segment_errno: 24, attach, proof: 5 };
    let invitation = Invitation { worker: WorkerId(1), ticket: 2, secret: SECRET, lanes };
    for (message, sample) in [
        (
            Message::Hello(HELLO),
            "2000000080000000756372570900000001000000000000000200000000000000\
             03000000000000000000000000000000",
        ),
        (
            welcome,
            "2000000081000000756372570900000004000000000000000000000000000000\
             a903dbc18908af8f315113b4089a61f0",
        ),
        (
            Message::Confirm { mac, profile: profile.clone() },
            "86000000820000007563725709000000314f328bd26fc8d47e6d100929239bda\
             0100000000000000020000000000000003000000000000000400000000000000\
             050000000000000027000000030600000007000000000000000000000000000000e803\
             0000000000000800000000000000ffffffffffffffff01000000000000000200\
             0000000000000100000000000000046e6f6465",
        ),
        (
            Message::Profile(profile),
            "7600000083000000756372570900000001000000000000000200000000000000\
             0300000000000000040000000000000005000000000000002700000003060000000700\
             0000000000000000000000000000e8030000000000000800000000000000ffff\
             ffffffffffff010000000000000002000000000000000100000000000000046e\
             6f6465",
        ),
        (
            Message::Commit(trial(Attach::Invisible)),
            "1000000084000000756372570900000018000000feffffff0500000000000000",
        ),
        (
            Message::Ready(trial(Attach::Failed(1))),
            "1000000085000000756372570900000018000000010000000500000000000000",
        ),
        (Message::Request, "00000000860000007563725709000000"),
        (
            Message::Invite(invitation),
            "2400000087000000756372570900000001000000000000000200000000000000\
             202122232425262728292a2b2c2d2e2f27000000",
        ),
        (Message::Decline(Why::Unwanted), "00000000880000007563725709000000"),
        (Message::Decline(Why::NoRoom), "0100000088000000756372570900000001"),
        (Message::Decline(Why::Late), "0100000088000000756372570900000002"),
        (
            Message::Decline(Why::NoDescriptor { limit: 1024 }),
            "09000000880000007563725709000000030004000000000000",
        ),
        (
            Message::Probe { mac: 9 },
            "1000000089000000756372570900000009000000000000000000000000000000",
        ),
        (
            Message::Probed(End { index: 2, mbps: Some(1000), mtu: 1500 }),
            "0c0000008a000000756372570900000002000000e8030000dc050000",
        ),
    ] {
        let bytes = hex::decode(sample).unwrap();
        let (&header, body) = bytes.split_first_chunk().unwrap();
        let (header, len) = Header::decode(header);
        assert_eq!((message.encode(), len as usize), ((header, body.to_vec()), body.len()));
        assert_eq!(Message::decode(header, body), Ok(message));
    }
}
