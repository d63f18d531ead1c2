//! How much of the card there is to divide: what is free, and what pods hold.
//!
//! Strangers have the rest. The sum is not exact while memory moves, because a pod counts it before the driver has
//! given it, and until after the driver has taken it back. Believing too much would give memory out twice, and
//! believing too little would pause pods for nothing.

use std::time::Duration;

use gpuslice_api::Bytes;

/// How long the card must look larger, or smaller, before that is believed.
const GROWING: Duration = Duration::from_millis(100);
const SHRINKING: Duration = Duration::from_millis(500);

/// The sum at one moment, without the memory that is in transit and with it.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub least: Bytes,
    pub most: Bytes,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Pool {
    believed: Option<Bytes>,
    /// Since when it has looked different, and the nearest to the belief that it has come since.
    doubt: Option<(Duration, Bytes)>,
}

impl Pool {
    /// Returns what pods can safely hold together just now, and what to divide among them.
    pub fn see(&mut self, now: Duration, Sighting { least, most }: Sighting) -> (Bytes, Bytes) {
        let Some(believed) = self.believed.or((least == most).then_some(most)) else { return (least, most) };
        let seen = believed.clamp(least, most);
        let earlier = self.doubt.filter(|(_, nearest)| nearest.cmp(&believed) == seen.cmp(&believed));
        let (since, before) = earlier.unwrap_or((now, seen));
        let (nearest, patience) =
            if seen > believed { (before.min(seen), GROWING) } else { (before.max(seen), SHRINKING) };
        let is_settled = seen == believed || now >= since + patience;
        let believed = if is_settled { nearest } else { believed };
        *self = Self { believed: Some(believed), doubt: (!is_settled).then_some((since, nearest)) };
        (believed.min(most), believed)
    }

    /// Whether another look is needed soon.
    pub fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answers to sightings that are 60 ms apart.
    fn answers(sightings: &[(u64, u64)]) -> Vec<(u64, u64)> {
        let mut pool = Pool::default();
        let see = |(&(least, most), step)| {
            let sighting = Sighting { least: Bytes::new(least), most: Bytes::new(most) };
            let (safe, divided) = pool.see(Duration::from_millis(60) * step, sighting);
            (safe.get(), divided.get())
        };
        sightings.iter().zip(0..).map(see).collect()
    }

    #[test]
    fn memory_in_transit_changes_nothing_however_long_it_takes() {
        assert_eq!(
            answers(&[[(20, 20)].as_slice(), &[(20, 29); 20], &[(11, 20); 20]].concat()),
            [(20, 20); 41]
        );
        assert_eq!(answers(&[(20, 29), (20, 20)]), [(20, 29), (20, 20)]);
    }

    #[test]
    fn a_change_is_believed_once_it_has_lasted() {
        assert_eq!(
            answers(&[(20, 20), (29, 29), (20, 20), (29, 29), (25, 25), (29, 29)])[4..],
            [(20, 20), (25, 25)]
        );
        assert_eq!(answers(&[[(20, 20)].as_slice(), &[(12, 12); 10]].concat())[9..], [(12, 20), (12, 12)]);
    }
}
