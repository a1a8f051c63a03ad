//! Round trips: `latency` and `am_latency`.

use std::cell::Cell;
use std::rc::Rc;

use super::payload::Stamp;
use super::run::{Partner, Run, Timing};
use super::tags::{PING, PING_HANDLER};
use crate::exit::Result;

pub fn tagged(run: &Run, partner: &Partner, size: usize) -> Result<Timing> {
    let (worker, peer) = (run.worker(), &partner.endpoint);
    let from_peer = run.filter(PING, partner);
    let recv = |target: &mut [u8]| Ok(worker.recv(from_peer, target)?.len);
    round_trips(run, partner, size, |source| peer.send(PING, source), recv)
}

pub fn active(run: &Run, partner: &Partner, size: usize) -> Result<Timing> {
    let (worker, peer) = (run.worker(), &partner.endpoint);
    let inbox = Rc::new(Cell::new(None));
    let delivery = Rc::clone(&inbox);
    worker.on_active_message(PING_HANDLER, move |message| delivery.set(Some(message)));
    let closed = peer.closed();
    round_trips(
        run,
        partner,
        size,
        #[inline(always)]
        |source| peer.send_active(PING_HANDLER, &[], source),
        #[inline(always)]
        |target| {
            let mut message = None;
            worker.progress_until(
                None,
                #[inline(always)]
                || {
                    message = message.take().or_else(|| inbox.take());
                    message.is_some() || closed.is_done()
                },
            )?;
            match message {
                Some(message) => Ok(message.recv(target)?.len),
                None => peer.status().map(|()| 0),
            }
        },
    )
}

/// `recv` returns the length that arrived.
#[inline]
fn round_trips(
    run: &Run,
    partner: &Partner,
    size: usize,
    send: impl Fn(&[u8]) -> ucr::Result<()>,
    recv: impl Fn(&mut [u8]) -> ucr::Result<usize>,
) -> Result<Timing> {
    let (mut source, mut target) = (run.memory(size)?, run.memory(size)?);
    let (source, target) = (&mut *source, &mut *target);
    let (payload, own) = (&run.payload, run.job.rank());
    let mut ping = |round| {
        payload.produce([&mut *source], Stamp::new(own, round));
        send(source)
    };
    let mut pong = |round| {
        payload.expect_len(recv(target)?, size);
        payload.consume([&*target], Stamp::new(partner.rank, round));
        Ok(())
    };
    if partner.we_lead {
        run.time(size, |round| ping(round).and_then(|()| pong(round)))
    } else {
        run.time(size, |round| pong(round).and_then(|()| ping(round)))
    }
}
