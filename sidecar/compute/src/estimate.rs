//! How long one kernel, graph or copy takes, from timing it now and then.

use crate::Micros;
use crate::turns::BURST;

/// Timing costs the card a few microseconds, so short work is timed at one launch in this many.
const EVERY: u8 = 32;
/// Work of this length is timed at every launch.
const ALWAYS: u32 = 1000;

/// Its last three timings. Their median leaves out one during which another pod had the card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    timings: [u32; 3],
    untimed: u8,
}

impl Estimate {
    /// What it takes, once two timings bear that out. The first includes loading the kernel.
    pub fn confirmed(&self) -> Option<Micros> {
        let [newest, middle, oldest] = self.timings;
        (middle > 0).then(|| oldest.clamp(newest.min(middle), newest.max(middle)).into())
    }

    /// Counts a launch. Returns what it should take, and whether to time it.
    pub fn launch(&mut self) -> (Micros, bool) {
        let [newest, _, oldest] = self.timings;
        let cost = self.confirmed().unwrap_or(if newest > 0 { newest.into() } else { BURST });
        let is_in_doubt = oldest == 0 || cost.abs_diff(newest.into()) > cost / 2 + 20;
        self.untimed = if is_in_doubt || newest >= ALWAYS { 0 } else { (self.untimed + 1) % EVERY };
        (cost, self.untimed == 0)
    }

    /// Adds a timing.
    pub fn record(&mut self, took: Micros) {
        let [newest, middle, _] = self.timings;
        self.timings = [u32::try_from(took).unwrap_or(u32::MAX).max(1), newest, middle];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimates for launches that take these times, and how many of them were timed.
    fn follow(times: impl IntoIterator<Item = Micros>) -> (Vec<Micros>, usize) {
        let (mut estimate, mut timings) = (Estimate::default(), 0);
        let launch = |took| {
            let (cost, timed) = estimate.launch();
            timings += usize::from(timed);
            timed.then(|| estimate.record(took));
            cost
        };
        (times.into_iter().map(launch).collect(), timings)
    }

    #[test]
    fn one_slow_launch_is_left_out_and_a_lasting_change_is_followed() {
        assert_eq!(follow([9000, 10, 10, 10]).0, [BURST, 9000, 10, 10]);
        assert_eq!(follow([2000, 2000, 2000, 9000, 2000, 2000]).0[1..], [2000; 5]);
        assert_eq!(follow([10; 3].into_iter().chain([500; 34])).0.last(), Some(&500));
    }

    #[test]
    fn short_work_is_seldom_timed() {
        assert_eq!((follow([10; 323]).1, follow([2000; 50]).1), (13, 50));
    }
}
