//! The pods of one card, as the node's side tells them to each.

use gpuslice_api::Priority;

use crate::board::ROWS;

const VERSION: u8 = 1;
/// What a pod with no weight counts as, beside one that has one.
const USUAL_WEIGHT: u8 = 50;

/// One pod of a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    /// Its row of the board.
    pub row: usize,
    /// Its `priority`.
    pub priority: Priority,
    /// Its `compute-weight`.
    pub weight: Option<u8>,
}

/// A card's pods, as one of them sees them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Roster {
    /// That one.
    pub own: Member,
    /// The rest.
    pub others: Vec<Member>,
}

impl Member {
    /// Whether the settings of these two make one of them wait for the other.
    pub fn contends_with(&self, other: &Self) -> bool {
        self.priority != other.priority || self.weight.is_some() || other.weight.is_some()
    }

    pub(crate) fn weight(&self) -> u64 {
        self.weight.unwrap_or(USUAL_WEIGHT).into()
    }
}

impl Roster {
    /// The length of the encoded form: a version, a spare byte, the own row, and two bytes for each row.
    pub const BYTES: usize = 4 + 2 * ROWS;

    /// As it is sent.
    pub fn encode(&self) -> Vec<u8> {
        let mut rows = vec![[0; 2]; ROWS];
        for member in self.others.iter().chain([&self.own]) {
            if let Some(row) = rows.get_mut(member.row) {
                *row = [member.priority as u8 + 1, member.weight.unwrap_or(0)];
            }
        }
        [&[VERSION, 0], &(self.own.row as u16).to_le_bytes(), rows.as_flattened()].concat()
    }

    /// Reads what was sent, unless that is of another version.
    pub fn decode(message: &[u8]) -> Option<Self> {
        let [VERSION, _, low, high, rows @ ..] = message else { return None };
        let member = |(row, &[priority, weight]): (usize, &[u8; 2])| {
            let priority = *Priority::ALL.get(usize::from(priority).checked_sub(1)?)?;
            Some(Member { row, priority, weight: (weight > 0).then_some(weight) })
        };
        let mut others: Vec<_> =
            rows.as_chunks().0.iter().take(ROWS).enumerate().filter_map(member).collect();
        let own =
            others.iter().position(|each| each.row == usize::from(u16::from_le_bytes([*low, *high])))?;
        Some(Self { own: others.swap_remove(own), others })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_pinned() {
        let own = Member { row: 2, priority: Priority::High, weight: None };
        let roster =
            Roster { own, others: vec![Member { row: 0, priority: Priority::Low, weight: Some(75) }] };
        let mut message = roster.encode();
        assert_eq!((message.len(), &message[..12]), (1028, &[1, 0, 2, 0, 1, 75, 0, 0, 3, 0, 0, 0][..]));
        assert_eq!(Roster::decode(&message), Some(roster));
        message[0] = 2;
        assert_eq!(Roster::decode(&message), None);
    }
}
