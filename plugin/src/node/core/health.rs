//! Judges each card by its own answers and errors. No verdict is for good.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuslice_api::{Bytes, CardUuid};

use super::cards::{Card, Condition};

/// The Xid errors after which NVIDIA's catalog calls for a reset or a reboot, but for 109, which a program can
/// cause. For any that are newer than this list, the driver itself says when a reset is due.
const HARMFUL: [u64; 16] = [48, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158];

pub struct Health {
    recover_after: Duration,
    /// Every card that ever answered, as it last did.
    known: Vec<Card>,
    /// Each card's latest harmful Xid.
    errors: BTreeMap<CardUuid, (u64, Instant)>,
}

impl Health {
    pub fn new(recover_after: Duration) -> Self {
        Self { recover_after, known: Vec::new(), errors: BTreeMap::new() }
    }

    pub fn note_xid(&mut self, card: CardUuid, xid: u64, now: Instant) {
        if HARMFUL.contains(&xid) {
            self.errors.insert(card, (xid, now));
        } else {
            tracing::info!("{card} reported Xid {xid}, which does not count against it");
        }
    }

    /// Takes the cards that answered just now, and returns all that ever did.
    pub fn judge(&mut self, answered: Vec<Card>, now: Instant) -> Vec<Card> {
        for card in &mut self.known {
            card.condition = Condition::Unhealthy("it does not answer the driver".into());
            (card.used, card.processes) = (Bytes::ZERO, Vec::new());
        }
        self.errors.retain(|_, (_, at)| now - *at < self.recover_after);
        for mut card in answered {
            if let (Condition::Healthy, Some((xid, _))) = (&card.condition, self.errors.get(&card.uuid)) {
                card.condition = Condition::Unhealthy(format!(
                    "it reported Xid {xid} within the last {:?}",
                    self.recover_after
                ));
            }
            match self.known.iter_mut().find(|known| known.uuid == card.uuid) {
                Some(known) => *known = card,
                None => self.known.push(card),
            }
        }
        self.known.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn healthy(health: &mut Health, answering: &[u8], now: Instant) -> Vec<bool> {
        let cards = health.judge(answering.iter().map(|number| Card::numbered(*number, 1024)).collect(), now);
        cards.iter().map(|card| card.condition == Condition::Healthy).collect()
    }

    #[test]
    fn an_applications_xid_does_not_count() {
        let (mut health, now) = (Health::new(MINUTE), Instant::now());
        [13, 31, 43, 45, 68, 109].into_iter().for_each(|xid| health.note_xid(CardUuid([0; 16]), xid, now));
        assert_eq!(healthy(&mut health, &[0], now), [true]);
    }

    #[test]
    fn a_hardware_xid_counts_against_its_card_until_it_has_been_quiet() {
        let (mut health, start) = (Health::new(2 * MINUTE), Instant::now());
        health.note_xid(CardUuid([1; 16]), 48, start);
        assert_eq!(healthy(&mut health, &[0, 1], start), [true, false]);
        health.note_xid(CardUuid([1; 16]), 79, start + MINUTE);
        assert_eq!(healthy(&mut health, &[0, 1], start + 2 * MINUTE), [true, false]);
        assert_eq!(healthy(&mut health, &[0, 1], start + 3 * MINUTE), [true, true]);
    }

    #[test]
    fn a_lost_card_keeps_its_place_and_returns_when_it_answers() {
        let (mut health, now) = (Health::new(MINUTE), Instant::now());
        healthy(&mut health, &[0, 1, 2], now);
        assert_eq!(healthy(&mut health, &[0, 2], now), [true, false, true]);
        assert_eq!(healthy(&mut health, &[0, 1, 2], now), [true; 3]);
    }
}
