//! When a process needs the card to itself, judged from looks at its launches and its streams.
//!
//! It does from its first launch until a moment after its work has ended. But one that launches more slowly than
//! the card computes, as small eager models do, loses little if its work queues up for a while. So it lets go
//! until it waits for a result. An urgent process with no idle time has none to lose, and does not let go.

use crate::{MS, Micros};

/// How long a process still needs the card after its work has ended, in case more follows.
const LINGER: Micros = 150;
/// A process that launches nothing for this long may be waiting in a way that we do not see.
const PAUSE: Micros = 250;
/// For how long it must have been launching, with no wait, before it lets go.
const STREAK: Micros = 300;
/// For how long it lets go each time that the card is found to have caught up with it.
const GAP: Micros = 6 * MS;
/// A process is idle when it has had no work for this long.
const IDLE: Micros = 3 * MS;
/// One that has not been idle for this long is working as fast as it can.
const FLAT_OUT: Micros = 30 * MS;
/// How often a process is looked at while pods of a lower priority stand still for it, and otherwise.
const URGENT_LOOK: Micros = 50;
const USUAL_LOOK: Micros = 200;

/// What one look has found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Look {
    /// It has launched since the last look.
    pub launched: bool,
    /// One of its threads has begun to wait for the card since then.
    pub waited: bool,
    /// Some of its work is not finished.
    pub runs: bool,
    /// One of its threads is held.
    pub held: bool,
}

/// What the looks so far add up to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    last_launch: Micros,
    last_work: Micros,
    streak_since: Micros,
    last_idle: Micros,
    /// Its launches are no claim on the card until then.
    pub gap_until: Micros,
}

impl Demand {
    /// Takes a look into account, and returns whether the process needs the card.
    pub fn update(&mut self, Look { launched, waited, runs, held }: Look, urgent: bool, now: Micros) -> bool {
        if now >= self.last_work + IDLE {
            self.last_idle = now;
        }
        let waits = held || waited || (runs && !launched && now >= self.last_launch + PAUSE);
        if waits || now >= self.last_work + STREAK || (urgent && now >= self.last_idle + FLAT_OUT) {
            (self.streak_since, self.gap_until) = (now, 0);
        } else if !runs && now >= self.streak_since + STREAK {
            self.gap_until = now + GAP;
        }
        if launched {
            self.last_launch = now;
        }
        if launched || runs {
            self.last_work = now;
        }
        held || (now >= self.gap_until && self.is_at_work(now))
    }

    /// Whether it has work, or has only just had.
    pub fn is_at_work(&self, now: Micros) -> bool {
        now < self.last_work + LINGER
    }

    /// How soon to look again. Pods of a lower priority stand still until an `urgent` process is seen to be done.
    pub fn next_look(&self, urgent: bool, now: Micros) -> Micros {
        let soonest = if urgent && now >= self.gap_until { URGENT_LOOK } else { USUAL_LOOK };
        (now.saturating_sub(self.last_launch) / 16).min(MS / 2).max(soonest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Looks every 100 µs: at a launch that is `Q`ueued or `D`one, at work that is `r`unning, at a `w`ait for it, at a
    /// `h`eld thread, or at nothing.
    fn needs_card_if(urgent: bool, looks: &str) -> String {
        let mut demand = Demand::default();
        let step = |(at, look): (usize, char)| {
            let look = Look {
                launched: "QD".contains(look),
                runs: "Qrw".contains(look),
                held: look == 'h',
                waited: look == 'w',
            };
            if demand.update(look, urgent, 1000 * MS + 100 * at as u64) { '#' } else { '.' }
        };
        looks.chars().enumerate().map(step).collect()
    }

    fn needs_card(looks: &str) -> String {
        needs_card_if(false, looks)
    }

    /// Each character, as often as its number says.
    fn runs_of(parts: &[(&str, usize)]) -> String {
        parts.iter().map(|(what, times)| what.repeat(*times)).collect()
    }

    #[test]
    fn a_request_has_the_card_until_just_after_its_end() {
        assert_eq!(needs_card("..Qrrrr.....hh.."), "..######....##..");
    }

    #[test]
    fn a_process_that_keeps_the_card_busy_never_lets_go() {
        assert_eq!(needs_card(&"Q".repeat(100)), "#".repeat(100));
    }

    #[test]
    fn one_that_the_card_keeps_up_with_lets_go_for_a_while_or_until_it_waits() {
        assert_eq!(needs_card("DDDDDQQrrrr..."), "###......###..");
        assert_eq!(needs_card("DDDDDQwr..."), "###...###..");
        assert_eq!(needs_card(&runs_of(&[("D", 5), ("Q", 65)])), runs_of(&[("#", 3), (".", 61), ("#", 6)]));
    }

    #[test]
    fn an_urgent_one_stops_letting_go_while_it_is_never_idle() {
        let looks = runs_of(&[("D", 310), (".", 30), ("D", 10)]);
        let [start, end] = [[("#", 3), (".", 297)], [("#", 3), (".", 7)]].map(|parts| runs_of(&parts));
        assert_eq!(needs_card_if(true, &looks), start + &runs_of(&[("#", 11), (".", 29)]) + &end);
        assert_eq!(needs_card(&looks), runs_of(&[("#", 3), (".", 337)]) + &end);
    }
}
