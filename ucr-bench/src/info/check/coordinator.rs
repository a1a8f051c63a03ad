//! Rank 0's schedule: hosts run their trials side by side, and each measures one at a time.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucr::{Job, Match};

use super::exercise::finish;
use super::inventory::Roster;
use super::messages::{Id, Inbox, Limits, NEWS, News, ORDER, Order, View, post};
use super::outcome::{Outcome, Stage};
use super::plan::{Trial, plan};

/// A trial that has not connected by then lets the next one start. Between rails most pairs never
/// do, and their timeouts would add up to many minutes.
const STALLED_AFTER: Duration = Duration::from_millis(200);
/// The most trials that a host has open.
const MOST_AT_ONCE: usize = 16;

struct Running {
    trial: Trial,
    stage: Stage,
    since: Instant,
    /// The answers to the last order.
    views: [Option<View>; 2],
}

impl Running {
    /// Whether it would disturb a measurement on its hosts.
    fn is_busy(&self) -> bool {
        match self.stage {
            Stage::Opening | Stage::Measuring => true,
            Stage::Connecting => self.since.elapsed() < STALLED_AFTER,
            Stage::Connected => false,
        }
    }

    fn enter(&mut self, stage: Stage) -> [Option<View>; 2] {
        (self.stage, self.since) = (stage, Instant::now());
        std::mem::take(&mut self.views)
    }
}

pub struct Coordinator<'a> {
    job: &'a Job,
    limits: Limits,
    news: Inbox,
    roster: Roster,
    /// When the last inventory came, while some are missing.
    gathering: Option<Instant>,
    queues: Vec<VecDeque<Trial>>,
    running: BTreeMap<Id, Running>,
    next_id: Id,
    outcomes: Vec<Outcome>,
}

impl<'a> Coordinator<'a> {
    pub fn start(job: &'a Job, limits: Limits) -> Self {
        allow_many_descriptors();
        let news = Inbox::new(job.worker(), Match::tag(NEWS));
        let (roster, queues, running, outcomes) = Default::default();
        let gathering = Some(Instant::now());
        Self { job, limits, news, roster, gathering, queues, running, next_id: 0, outcomes }
    }

    pub fn has_news(&self) -> bool {
        self.news.has_mail()
    }

    pub fn results(&self) -> (&Roster, &[Outcome]) {
        (&self.roster, &self.outcomes)
    }

    /// Acts on the news and the time, and says whether anything is left to do.
    pub fn advance(&mut self) -> bool {
        while let Some(mail) = self.news.take() {
            // A message that was lost with its sender shows in that rank's endpoint.
            let Ok((received, news)) = mail else { break };
            let Some(rank) = self.job.rank_of(received.source) else { continue };
            match news {
                Ok(News::Inventory(Ok(inventory))) if self.gathering.is_some() => {
                    self.roster.inventories.insert(rank, *inventory);
                    self.gathering = Some(Instant::now());
                }
                Ok(News::Inventory(Ok(_))) => {}
                Ok(News::Inventory(Err(why))) | Err(why) => self.lose(rank, why),
                Ok(News::Trial(id, view)) => self.note(id, rank, *view),
            }
        }
        if self.gathering.is_some_and(|since| !self.has_gathered(since)) {
            return true;
        }
        self.end_the_overdue();
        self.start_what_fits();
        !self.running.is_empty()
    }

    /// Lets the other ranks go.
    pub fn dismiss(self) {
        let deadline = Instant::now() + self.limits.for_rank();
        let mut flushes = Vec::new();
        for rank in 1..self.job.size() {
            self.order(rank, &Order::Dismiss);
            if !self.roster.lost.contains_key(&rank) {
                flushes.extend(self.job.endpoint(rank).map(|it| it.iflush()));
            }
        }
        // A rank that misses the order leaves when its connection ends.
        flushes.into_iter().for_each(|flush| drop(finish(flush, deadline)));
    }

    fn order(&self, rank: usize, order: &Order) {
        if let Ok(endpoint) = self.job.endpoint(rank) {
            post(&endpoint, ORDER, order);
        }
    }

    fn lose(&mut self, rank: usize, why: String) {
        self.roster.lost.entry(rank).or_insert(why);
    }

    /// Gives up a rank that owes an answer, if its endpoint has failed or its time is over.
    fn watch(&mut self, rank: usize, since: Instant) {
        let patience = self.limits.for_rank();
        match self.job.endpoint(rank).and_then(|endpoint| endpoint.status()) {
            Err(error) => self.lose(rank, error.to_string()),
            Ok(()) if since.elapsed() > patience => {
                self.lose(rank, format!("it gave no answer within {patience:?}"));
            }
            Ok(()) => {}
        }
    }

    /// Makes the plan once every rank has sent its inventory or is lost.
    fn has_gathered(&mut self, since: Instant) -> bool {
        let owes = |roster: &Roster, rank| {
            !roster.inventories.contains_key(&rank) && !roster.lost.contains_key(&rank)
        };
        let ranks = 0..self.job.size();
        for rank in Vec::from_iter(ranks.clone().filter(|&rank| owes(&self.roster, rank))) {
            self.watch(rank, since);
        }
        if ranks.clone().any(|rank| owes(&self.roster, rank)) {
            return false;
        }
        self.roster.find_hosts(self.job.nodes());
        (self.queues, self.gathering) = (plan(&self.roster), None);
        true
    }

    fn note(&mut self, id: Id, rank: usize, view: View) {
        let Some(running) = self.running.get_mut(&id) else { return };
        let ranks = running.trial.ranks();
        running.views[usize::from(rank == ranks[1])] = Some(view);
        let answered = running.views.iter().all(Option::is_some);
        match running.stage {
            // Both sides' views are wanted, since either may hold the refusal or the wrong byte.
            _ if !answered => {}
            Stage::Opening if running.views.iter().flatten().all(|it| it.error.is_none()) => {
                let addresses = running.enter(Stage::Connecting).into_iter().flatten().rev();
                for (rank, view) in ranks.into_iter().zip(addresses) {
                    self.order(rank, &Order::Connect(id, view.address));
                }
            }
            Stage::Connecting if Outcome::is_on_course(&running.trial, &running.views) => {
                running.enter(Stage::Connected);
            }
            _ => self.end(id),
        }
    }

    fn end(&mut self, id: Id) {
        let Some(Running { trial, stage, views, .. }) = self.running.remove(&id) else { return };
        trial.ranks().into_iter().for_each(|rank| self.order(rank, &Order::Close(id)));
        self.outcomes.push(Outcome::judge(trial, stage, views, &self.roster));
    }

    fn end_the_overdue(&mut self) {
        for id in Vec::from_iter(self.running.keys().copied()) {
            let Running { trial, stage, since, views } = &self.running[&id];
            let (ranks, since) = (trial.ranks(), *since);
            let owing = views.each_ref().map(|view| view.is_none() && *stage != Stage::Connected);
            for (rank, _) in ranks.into_iter().zip(owing).filter(|&(_, owes)| owes) {
                self.watch(rank, since);
            }
            if ranks.iter().any(|rank| self.roster.lost.contains_key(rank)) {
                self.end(id);
            }
        }
    }

    fn start_what_fits(&mut self) {
        let hosts = self.roster.hosts.len();
        let (mut busy, mut open) = (vec![false; hosts], vec![0; hosts]);
        for running in self.running.values() {
            for host in running.trial.hosts().into_iter().skip(running.trial.is_local().into()) {
                busy[host] |= running.is_busy();
                open[host] += 1;
            }
        }
        let mut claim = |trial: &Trial| {
            let free = trial.hosts().iter().all(|&host| !busy[host]);
            trial.hosts().iter().filter(|_| free).for_each(|&host| busy[host] = true);
            free
        };
        let mut orders = Vec::new();
        for (&id, running) in &mut self.running {
            if running.stage == Stage::Connected && claim(&running.trial) {
                running.enter(Stage::Measuring);
                orders.extend(running.trial.ranks().map(|rank| (rank, Order::Measure(id))));
            }
        }
        let roster = &self.roster;
        let is_lost =
            |trial: &mut Trial| trial.ranks().iter().any(|it| roster.lost.contains_key(it));
        let has_room = |trial: &Trial| {
            let most = |rank| if roster.inventories[rank].roomy { MOST_AT_ONCE } else { 1 };
            trial.ends.iter().all(|end| open[end.host] < most(&end.rank))
        };
        for queue in &mut self.queues {
            while let Some(trial) = queue.pop_front_if(is_lost) {
                self.outcomes.push(Outcome::judge(trial, Stage::Opening, [None, None], roster));
            }
            let Some(trial) = queue.pop_front_if(|it| has_room(it) && claim(it)) else { continue };
            let id = self.next_id;
            self.next_id += 1;
            for (side, rank) in trial.ranks().into_iter().enumerate() {
                orders.push((rank, Order::Open(id, trial.setup(side, roster, self.limits))));
            }
            let (stage, since) = (Stage::Opening, Instant::now());
            self.running.insert(id, Running { trial, stage, since, views: [None, None] });
        }
        orders.iter().for_each(|(rank, order)| self.order(*rank, order));
    }
}

/// Rank 0 has a connection to every rank.
fn allow_many_descriptors() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, the ranks that find no descriptor are reported with the limit.
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
