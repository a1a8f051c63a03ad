//! One rank's part in a run: what every test uses, and the timed loop.

use std::cell::Cell;
use std::ops::Range;
use std::time::Instant;

use ucr::{Endpoint, Job, Match, Worker};

use super::collective::Phases;
use super::company::{Company, CompanyTraffic};
use super::memory::Memory;
use super::options::Options;
use super::payload::Payload;
use crate::exit::{Code, Failure, Result};

/// What one rank measured at one size, in seconds per iteration.
#[derive(Clone, Debug, Default)]
pub struct Timing {
    pub iterations: u64,
    pub mean: f64,
    /// Each iteration's, if percentiles are reported.
    pub samples: Vec<f64>,
    /// Of a nonblocking collective.
    pub phases: Phases,
}

impl Timing {
    /// `total` is the seconds of all iterations.
    pub fn new(iterations: u64, total: f64, samples: Vec<f64>) -> Self {
        Self { iterations, mean: total / iterations as f64, samples, phases: Phases::default() }
    }
}

pub struct Run<'a> {
    pub job: &'a Job,
    pub options: &'a Options,
    pub payload: Payload,
    round: Cell<u64>,
    company: Option<Box<Company>>,
}

/// The other end of a point-to-point test.
pub struct Partner {
    pub rank: usize,
    pub endpoint: Endpoint,
    /// Whether this rank, not the partner, starts each exchange.
    pub we_lead: bool,
}

impl<'a> Run<'a> {
    pub fn new(job: &'a Job, options: &'a Options) -> Self {
        Self { job, options, payload: Payload::new(options), round: Cell::new(0), company: None }
    }

    /// Sets up the company that the options ask for, together with the partner.
    pub fn add_company(&mut self) -> Result<()> {
        if self.options.company.counts().iter().any(|&(_, count)| count > 0) {
            let company = Company::new(self.partner()?.endpoint, &self.options.company)?;
            self.company = Some(Box::new(company));
        }
        Ok(())
    }

    pub fn exchange_with_company(&self) -> ucr::Result<()> {
        self.company.as_deref().map_or(Ok(()), Company::exchange)
    }

    /// Checks and ends the company, and returns its traffic summed over the ranks.
    pub fn finish_company(&mut self) -> Result<CompanyTraffic> {
        let Some(company) = self.company.take() else { return Ok(CompanyTraffic::default()) };
        let (own, mut total) = (company.finish()?, [0; 2]);
        self.job.allreduce(&[own.mm, own.tcp], &mut total, ucr::Sum)?;
        Ok(CompanyTraffic { mm: total[0], tcp: total[1] })
    }

    /// What a receive of the partner's messages asks for.
    pub fn filter(&self, tag: u64, partner: &Partner) -> Match {
        let filter = Match::tag(tag);
        if self.options.any_source() { filter } else { filter.from(&partner.endpoint) }
    }

    pub fn worker(&self) -> &'a Worker {
        self.job.worker()
    }

    pub fn partner(&self) -> ucr::Result<Partner> {
        let (own, size) = (self.job.rank(), self.job.size());
        let rank = (own + size / 2) % size;
        Ok(Partner { rank, endpoint: self.job.endpoint(rank)?, we_lead: own < rank })
    }

    pub fn memory(&self, len: usize) -> Result<Memory> {
        Memory::new(self.worker().context(), self.options.memory, len)
    }

    /// Times iterations of `step`, reading the clock only around all of them unless `-z` asks.
    pub fn time(
        &self,
        size: usize,
        mut step: impl FnMut(u64) -> ucr::Result<()>,
    ) -> Result<Timing> {
        if self.options.tail_lat.is_some() {
            return self.time_each(size, |round| seconds(|| step(round)));
        }
        self.time_batches(size, |rounds, _| seconds(|| rounds.into_iter().try_for_each(&mut step)))
    }

    /// Times iterations of a `step` that returns the seconds which count.
    pub fn time_each(
        &self,
        size: usize,
        mut step: impl FnMut(u64) -> ucr::Result<f64>,
    ) -> Result<Timing> {
        self.time_batches(size, |rounds, samples| {
            rounds.into_iter().try_fold(0.0, |total, round| {
                let took = step(round)?;
                if self.options.tail_lat.is_some() {
                    samples.push(took);
                }
                Ok(total + took)
            })
        })
    }

    /// Keeps step with a partner that does all the work.
    pub fn attend(&self, size: usize) -> Result<Timing> {
        self.time_batches(size, |_, _| Ok(0.0))
    }

    /// Warms up, chooses the iterations, and runs them. `batch` returns their total seconds,
    /// and under `-z` adds those of each to the samples.
    pub fn time_batches(
        &self,
        size: usize,
        mut batch: impl FnMut(Range<u64>, &mut Vec<f64>) -> ucr::Result<f64>,
    ) -> Result<Timing> {
        let mut samples = Vec::new();
        // Returns the seconds that count, and those that passed.
        let mut pass = |iterations: u64| -> Result<(f64, f64)> {
            samples.clear();
            if self.options.tail_lat.is_some() && samples.try_reserve(iterations as usize).is_err()
            {
                return Err(Failure::new(Code::Failed, "-z cannot hold so many samples; lower -i"));
            }
            let end = self.round.get().saturating_add(iterations);
            self.job.barrier()?;
            let (start, mut counted) = (Instant::now(), 0.0);
            while let Some(rounds) = self.next_stretch(end)? {
                counted += batch(rounds, &mut samples)?;
            }
            Ok((counted, start.elapsed().as_secs_f64()))
        };
        let (warmup, iterations) = self.options.iterations(size);
        pass(warmup)?;
        let (iterations, counted) = match self.options.time {
            Some(budget) => self.fit(budget, pass)?,
            None => (iterations, pass(iterations)?.0),
        };
        Ok(Timing::new(iterations, counted, samples))
    }

    /// Prepares for the next rounds before `end` that are timed without a pause. It is never
    /// inlined, so that company does not change how the timed loops are compiled.
    #[inline(never)]
    fn next_stretch(&self, end: u64) -> ucr::Result<Option<Range<u64>>> {
        let (first, stretch) = (self.round.get(), self.options.stretch());
        if first == end {
            return Ok(None);
        }
        if stretch.is_some() {
            self.exchange_with_company()?;
            // A rank may fall asleep in the first barrier, and its waking must not be timed.
            self.job.barrier()?;
            self.job.barrier()?;
        }
        self.round.set(end.min(first.saturating_add(stretch.unwrap_or(u64::MAX))));
        Ok(Some(first..self.round.get()))
    }

    /// Runs ever longer trials, then a pass that takes rank 0 about `budget` seconds, and returns
    /// its iterations and the seconds that count.
    fn fit(
        &self,
        budget: f64,
        mut pass: impl FnMut(u64) -> Result<(f64, f64)>,
    ) -> Result<(u64, f64)> {
        let (mut iterations, mut fitted) = (1, false);
        loop {
            let (counted, mut passed) = pass(iterations)?;
            self.job.broadcast(0, std::slice::from_mut(&mut passed))?;
            // A trial that was interrupted leads to a pass that is too short, and only another trial.
            if fitted && passed >= budget / 4.0 {
                return Ok((iterations, counted));
            }
            fitted = passed >= budget / 8.0;
            let growth = if fitted { budget / passed } else { 4.0 };
            iterations = (iterations as f64 * growth).ceil() as u64;
        }
    }
}

#[inline]
pub fn seconds(work: impl FnOnce() -> ucr::Result<()>) -> ucr::Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}
