//! Ends a rank whose partner is lost while it receives from any peer. Such a receive does not fail,
//! since another peer could still match it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use ucr::Request;

use super::run::Partner;
use crate::exit::{self, Code, Failure};

/// Watches until it is dropped. It posts no receive, which would itself be company.
pub struct Watch {
    _closed: Request<()>,
}

struct ExitOnWake {
    own: usize,
    partner: usize,
}

impl Watch {
    pub fn new(own: usize, partner: &Partner) -> Self {
        let waker = Waker::from(Arc::new(ExitOnWake { own, partner: partner.rank }));
        let mut closed = partner.endpoint.closed();
        if Pin::new(&mut closed).poll(&mut Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
        Self { _closed: closed }
    }
}

impl Wake for ExitOnWake {
    fn wake(self: Arc<Self>) {
        let message = format!("rank {}: lost rank {}", self.own, self.partner);
        exit::report("ucr-bench", Err(Failure::lost_peer(message)));
        std::process::exit(Code::Failed as i32);
    }
}
