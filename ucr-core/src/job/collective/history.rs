//! This rank's recent calls, and the error that says how another rank's differ.

use std::cell::{Cell, RefCell};

use super::call::Call;
use crate::Error;
use crate::job::card::job_error;

/// How many calls an error can still describe. Finding a disagreement does not depend on it.
const REMEMBERED_CALLS: usize = 128;

pub struct History {
    /// Calls count from 1, refused ones included.
    latest: Cell<u64>,
    calls: Box<[Cell<Call>; REMEMBERED_CALLS]>,
    /// The number and the error of the latest refused call.
    refusal: RefCell<Option<(u64, Error)>>,
}

impl History {
    pub fn new() -> Self {
        let calls = Box::new([const { Cell::new(Call::REFUSED) }; REMEMBERED_CALLS]);
        Self { latest: Cell::new(0), calls, refusal: RefCell::new(None) }
    }

    #[inline(always)]
    pub fn latest(&self) -> u64 {
        self.latest.get()
    }

    #[inline(always)]
    pub fn latest_call(&self) -> Call {
        self.calls[self.latest.get() as usize % REMEMBERED_CALLS].get()
    }

    #[inline(always)]
    pub fn record(&self, call: Call) {
        let number = self.latest.get() + 1;
        self.latest.set(number);
        self.calls[number as usize % REMEMBERED_CALLS].set(call);
    }

    pub fn record_refusal(&self, error: &Error) {
        self.record(Call::REFUSED);
        self.refusal.replace(Some((self.latest(), error.clone())));
    }

    pub fn call(&self, number: u64) -> Option<Call> {
        let age = self.latest.get().checked_sub(number)?;
        (age < REMEMBERED_CALLS as u64)
            .then(|| self.calls[number as usize % REMEMBERED_CALLS].get())
    }

    pub fn describe(&self, number: u64) -> String {
        match (&*self.refusal.borrow(), self.call(number)) {
            (Some((refused, error)), _) if *refused == number => describe_refusal(error),
            (_, Some(call)) => call.to_string(),
            (_, None) => format!("another one, {} calls ago", self.latest.get() - number),
        }
    }
}

pub fn describe_refusal(reason: impl std::fmt::Display) -> String {
    format!("{} ({reason})", Call::REFUSED)
}

/// `sides` are two ranks, each with a description of its call.
pub fn disagreement(number: u64, mut sides: [(usize, String); 2]) -> Error {
    sides.sort();
    let [(low, low_call), (high, high_call)] = sides;
    let high_call =
        if high_call == low_call { "the same with other counts".into() } else { high_call };
    job_error(format!(
        "the ranks disagree: rank {low}'s call {number} is {low_call}, but rank {high}'s call \
         {number} is {high_call}; all ranks must make the same collective calls in the same order"
    ))
    .with_rank(low)
}
