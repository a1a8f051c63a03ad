//! Who gets a mapping of a region, which cannot be taken back.

use ucr::{Access, Key, Lane};
use ucr_testkit::{check, pattern};

use crate::common::{mappings, using};
use crate::support::{Member, SMALL, carried};

#[test]
fn a_stranger_reaches_a_region_without_a_mapping() {
    using("sm", 2).run(|rank| {
        let member = Member::join(rank);
        if rank.index() == 0 {
            let address = String::from_utf8(rank.hear(1)).unwrap().parse().unwrap();
            let peer = member.worker.dial(address).unwrap();
            let remote = peer.open(&Key::from_bytes(&member.hear(1)).unwrap()).unwrap();
            assert_eq!((remote.as_ptr(), mappings("ucr-window").len()), (None, 0));
            remote.put(0, &pattern(1, SMALL)).unwrap();
            assert_eq!(carried(&peer, Lane::Mm), SMALL);
            return member.sync();
        }
        let region = member.worker.context().region(SMALL, Access::all()).unwrap();
        let listener = member.worker.listen("127.0.0.1:0".parse().unwrap()).unwrap();
        rank.tell(0, listener.local_addr().to_string().as_bytes());
        let _client = listener.accept().unwrap().accept().unwrap();
        rank.tell(0, &region.key().to_bytes());
        member.sync();
        // SAFETY: the region has these bytes, and the put has ended.
        check(1, unsafe { std::slice::from_raw_parts(region.as_ptr(), SMALL) });
    });
}
