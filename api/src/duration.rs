//! Reading durations as people write them.

use std::time::Duration;

use crate::Problem;

/// The longest duration that a setting takes.
const MAX_DURATION: Duration = Duration::from_secs(7 * 24 * 3600);

/// Reads a duration such as `500ms` or `5m`.
pub fn parse_duration(value: &str) -> Result<Duration, Problem> {
    let parsed = humantime::parse_duration(value).ok();
    let allowed = Duration::from_millis(1)..=MAX_DURATION;
    parsed.filter(|duration| allowed.contains(duration)).ok_or_else(|| Problem::Duration(value.into()))
}
