//! Windows of tagged messages: `bw`, `mbw_mr` and `bibw`.

use std::mem::take;

use ucr::{Endpoint, Match, Received, Request};

use super::catalog::Test;
use super::memory::{Layout, Memory, recycle};
use super::overlap::OverlappingReceives;
use super::payload::Stamp;
use super::run::{Partner, Run, Timing, seconds};
use super::tags::{ACKNOWLEDGEMENT, DATA};
use crate::exit::Result;

pub fn one_way(run: &Run, partner: &Partner, size: usize) -> Result<Timing> {
    let peer = &partner.endpoint;
    if partner.we_lead {
        let mut sender = Sender::new(run, size)?;
        let acknowledgement = run.filter(ACKNOWLEDGEMENT, partner);
        time_windows(run, size, |round| {
            sender.send(peer, round)?;
            run.worker().recv(acknowledgement, &mut [0u8]).map(drop)
        })
    } else {
        let mut receiver = Receiver::new(run, partner, size)?;
        time_windows(run, size, |round| {
            receiver.receive(partner, round, || Ok(()))?;
            peer.send(ACKNOWLEDGEMENT, &[0u8])
        })
    }
}

/// In `mbw_mr` all pairs start each window together, after a barrier that is not timed. Otherwise a
/// pair that finished early would leave the others more of the machine.
#[inline]
fn time_windows(
    run: &Run,
    size: usize,
    mut window: impl FnMut(u64) -> ucr::Result<()>,
) -> Result<Timing> {
    if run.options.test != Test::MbwMr {
        return run.time(size, window);
    }
    run.time_each(size, |round| {
        run.job.barrier()?;
        seconds(|| window(round))
    })
}

pub fn both_ways(run: &Run, partner: &Partner, size: usize) -> Result<Timing> {
    let (mut sender, mut receiver) = (Sender::new(run, size)?, Receiver::new(run, partner, size)?);
    run.time(size, |round| {
        receiver.receive(partner, round, || sender.send(&partner.endpoint, round))
    })
}

struct Sender<'a> {
    run: &'a Run<'a>,
    layout: Layout,
    memory: Memory,
    spare: Vec<Request<(), &'static [u8]>>,
}

impl<'a> Sender<'a> {
    fn new(run: &'a Run, size: usize) -> Result<Self> {
        let layout = run.options.layout(size);
        let spare = Vec::with_capacity(layout.messages);
        Ok(Self { run, layout, memory: run.memory(layout.bytes())?, spare })
    }

    fn send(&mut self, peer: &Endpoint, round: u64) -> ucr::Result<()> {
        let Self { run, layout, memory, spare } = self;
        run.payload.produce(layout.buffers(memory), Stamp::new(run.job.rank(), round));
        run.worker().scope(|scope| {
            let mut requests = recycle(take(spare));
            requests.extend(layout.messages(memory).map(|(_, data)| scope.isend(peer, DATA, data)));
            for request in requests.drain(..) {
                request.wait().0?;
            }
            *spare = recycle(requests);
            Ok(())
        })
    }
}

struct Receiver<'a> {
    run: &'a Run<'a>,
    layout: Layout,
    filter: Match,
    targets: Targets,
}

enum Targets {
    Single(OverlappingReceives),
    Multiple(Memory, Vec<Request<Received, &'static mut [u8]>>),
}

impl<'a> Receiver<'a> {
    fn new(run: &'a Run, partner: &Partner, size: usize) -> Result<Self> {
        let layout = run.options.layout(size);
        let targets = match layout.stride {
            0 => Targets::Single(OverlappingReceives::new(run.memory(size)?)),
            _ => {
                Targets::Multiple(run.memory(layout.bytes())?, Vec::with_capacity(layout.messages))
            }
        };
        Ok(Self { run, layout, filter: run.filter(DATA, partner), targets })
    }

    /// Posts a window of receives, calls `meanwhile`, and waits for them.
    fn receive(
        &mut self,
        partner: &Partner,
        round: u64,
        meanwhile: impl FnOnce() -> ucr::Result<()>,
    ) -> ucr::Result<()> {
        let (worker, payload, layout) = (self.run.worker(), &self.run.payload, self.layout);
        let (data, stamp) = (self.filter, Stamp::new(partner.rank, round));
        match &mut self.targets {
            Targets::Single(receives) => {
                let last = receives.receive(worker, data, layout.messages, meanwhile)?;
                payload.consume([last], stamp);
            }
            Targets::Multiple(memory, spare) => {
                let buffers = layout.buffers(memory);
                worker.scope(|scope| {
                    let mut requests = recycle(take(spare));
                    requests.extend(buffers.map(move |buffer| scope.irecv(data, buffer)));
                    meanwhile()?;
                    for request in requests.drain(..) {
                        payload.expect_len(request.wait().0?.len, layout.size);
                    }
                    *spare = recycle(requests);
                    ucr::Result::Ok(())
                })?;
                payload.consume(layout.buffers(memory), stamp);
            }
        }
        Ok(())
    }
}
