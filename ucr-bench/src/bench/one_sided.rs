//! Put, get and fetch-and-add. Rank 0 operates on a window of rank 1.
//!
//! The owner only waits in the barrier that follows, except under `-c`, where it writes or checks
//! its window in each iteration and the two ranks take turns.

use std::mem::take;

use ucr::{Access, Atomic, Key, Match, RemoteWindow, Request, Window};

use super::catalog::Family;
use super::memory::{self, Layout, recycle};
use super::options::WindowKind;
use super::payload::Stamp;
use super::run::{Partner, Run, Timing};
use super::tags::{KEY, TURN};
use crate::exit::Result;

#[derive(Clone, Copy)]
pub enum Operation {
    Put,
    Get,
    FetchAdd,
}

pub fn measure(run: &Run, partner: &Partner, size: usize, operation: Operation) -> Result<Timing> {
    let side = Side { run, partner, layout: run.options.layout(size) };
    let (worker, len) = (run.worker(), side.layout.bytes());
    if !partner.we_lead {
        return match run.options.win_options {
            WindowKind::Allocate => side.own(&worker.window(len, Access::all())?, operation),
            WindowKind::Create => {
                side.own(&worker.expose(memory::heap(len)?, Access::all())?, operation)
            }
        };
    }
    let (_, key) = worker.recv_vec(Match::tag(KEY).from(&partner.endpoint))?;
    let window = partner.endpoint.open(&Key::from_bytes(&key)?)?;
    let timing = match operation {
        Operation::Put => side.put(&window),
        Operation::Get => side.get(&window),
        Operation::FetchAdd => side.fetch_add(&window),
    }?;
    run.job.barrier()?;
    Ok(timing)
}

struct Side<'a> {
    run: &'a Run<'a>,
    partner: &'a Partner,
    layout: Layout,
}

impl Side<'_> {
    fn own<B>(&self, window: &Window<B>, operation: Operation) -> Result<Timing> {
        let (Self { run, partner, layout }, payload) = (self, &self.run.payload);
        let mut copy = memory::heap(layout.bytes())?;
        window.write(0, &copy)?;
        if let Operation::FetchAdd = operation {
            window.write(0, &[payload.first_word(Stamp::new(run.job.rank(), 0))])?;
        }
        partner.endpoint.send(KEY, &window.key().to_bytes())?;
        let timing = match operation {
            Operation::Put if payload.is_checked() => run.time(layout.size, |round| {
                self.await_turn()?;
                window.read(0, &mut copy)?;
                payload.consume(layout.buffers(&mut copy), Stamp::new(partner.rank, round));
                self.pass_turn()
            }),
            Operation::Get if payload.is_checked() => run.time(layout.size, |round| {
                payload.produce(layout.buffers(&mut copy), Stamp::new(run.job.rank(), round));
                window.write(0, &copy)?;
                self.pass_turn()?;
                self.await_turn()
            }),
            _ => run.attend(layout.size),
        }?;
        run.job.barrier()?;
        Ok(timing)
    }

    fn put(&self, window: &RemoteWindow) -> Result<Timing> {
        let (run, layout) = (self.run, self.layout);
        let blocking = run.options.test.family() == Family::Latency;
        let source = &mut *run.memory(layout.bytes())?;
        let mut spare: Vec<Request<(), &[u8]>> = Vec::with_capacity(layout.messages);
        run.time(layout.size, |round| {
            run.payload.produce(layout.buffers(source), Stamp::new(run.job.rank(), round));
            if blocking {
                window.put(0, &source[..layout.size])?;
            } else {
                run.worker().scope(|scope| {
                    let mut requests = recycle(take(&mut spare));
                    let messages = layout.messages(source);
                    requests.extend(messages.map(|(at, data)| scope.iput(window, at, data)));
                    let done = requests.drain(..).try_for_each(|request| request.wait().0);
                    spare = recycle(requests);
                    done
                })?;
            }
            window.flush()?;
            self.pass_turn()?;
            self.await_turn()
        })
    }

    fn get(&self, window: &RemoteWindow) -> Result<Timing> {
        let (run, layout) = (self.run, self.layout);
        let blocking = run.options.test.family() == Family::Latency;
        let target = &mut *run.memory(layout.bytes())?;
        let mut spare: Vec<Request<(), &mut [u8]>> = Vec::with_capacity(layout.messages);
        run.time(layout.size, |round| {
            self.await_turn()?;
            if blocking {
                window.get(0, &mut target[..layout.size])?;
            } else {
                let buffers = layout.buffers(target).zip((0..).step_by(layout.stride));
                run.worker().scope(|scope| {
                    let mut requests = recycle(take(&mut spare));
                    requests.extend(buffers.map(|(buffer, at)| scope.iget(window, at, buffer)));
                    let done = requests.drain(..).try_for_each(|request| request.wait().0);
                    spare = recycle(requests);
                    done
                })?;
            }
            run.payload.consume(layout.buffers(target), Stamp::new(self.partner.rank, round));
            self.pass_turn()
        })
    }

    fn fetch_add(&self, window: &RemoteWindow) -> Result<Timing> {
        let payload = &self.run.payload;
        let mut expected = payload.first_word(Stamp::new(self.partner.rank, 0));
        self.run.time(self.layout.size, |round| {
            let addend = payload.first_word(Stamp::new(0, round));
            let found = window.atomic(0, Atomic::Add(addend))?;
            if payload.is_checked() && found != expected {
                payload.fail(|| format!("round {round} fetched {found:#x}, not {expected:#x}"));
            }
            expected = expected.wrapping_add(addend);
            Ok(())
        })
    }

    #[inline]
    fn pass_turn(&self) -> ucr::Result<()> {
        if self.run.payload.is_checked() {
            self.partner.endpoint.send::<u8>(TURN, &[])
        } else {
            Ok(())
        }
    }

    #[inline]
    fn await_turn(&self) -> ucr::Result<()> {
        if self.run.payload.is_checked() {
            self.run.worker().recv::<u8>(Match::tag(TURN).from(&self.partner.endpoint), &mut [])?;
        }
        Ok(())
    }
}
