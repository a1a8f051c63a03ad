//! Counting what each lane carries, for the report of the lanes.

use ucr_transports::lane::Effort;

use crate::lane::Lane;
use crate::select::{Lanes, Traffic};

#[derive(Default)]
pub struct Meter {
    /// What the message lane has carried since it was last added to the report.
    frames: Traffic,
    report: Lanes,
}

impl Meter {
    /// The traffic of whichever lane carries the frames.
    #[inline(always)]
    pub fn frames(&mut self) -> &mut Traffic {
        &mut self.frames
    }

    pub fn count_effort(&mut self, Effort { registrations, hits, copied }: Effort) {
        let more = Traffic { registrations, registration_hits: hits, copied, ..Traffic::default() };
        self.frames.add(more);
    }

    pub fn of(&mut self, lane: Lane) -> &mut Traffic {
        self.report.traffic_mut(lane)
    }

    pub fn message_lane(&self) -> Option<Lane> {
        self.report.message
    }

    /// The report, up to date.
    pub fn report(&mut self) -> &mut Lanes {
        if let Some(lane) = self.report.message {
            let frames = std::mem::take(&mut self.frames);
            self.of(lane).add(frames);
        }
        &mut self.report
    }
}
