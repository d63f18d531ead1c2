//! Choosing which run's sidecar is a card's arbiter: the one that has the card's pipe locked.
//!
//! The kernel hands the lock on when its holder ends, however that happens.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;
use std::{fs, io, thread};

use gpuslice_api::{CardUuid, Grant};
use gpuslice_ledger::ring_pipe;
use gpuslice_lending::{Bell, RETURN_WITHIN};

use super::home::AmongRuns;
use crate::runs;

const RETRY: Duration = Duration::from_secs(1);

/// The pipes that this sidecar has locked, until its run is over.
static LED: Mutex<Option<Vec<PathBuf>>> = Mutex::new(Some(Vec::new()));

fn led() -> MutexGuard<'static, Option<Vec<PathBuf>>> {
    LED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn pipes(card: CardUuid) -> impl Iterator<Item = PathBuf> {
    let name = format!("gpuslice-arbiter-{}-{card}", nix::unistd::geteuid());
    runs::places().into_iter().map(move |place| place.join(&name))
}

/// Has the arbiters of a run's cards look at their runs again.
pub fn stir(grant: &Grant) {
    grant.cards().iter().flat_map(|card| pipes(card.uuid)).for_each(|pipe| ring_pipe(&pipe));
}

/// From the first call on, this sidecar is ready to be the arbiter of each of its cards.
pub fn offer_to_lead(grant: &Grant) {
    static OFFERED: Once = Once::new();
    OFFERED.call_once(|| {
        stir(grant);
        for card in grant.cards().iter().map(|card| card.uuid) {
            let _ = thread::Builder::new()
                .name("arbiter".into())
                .spawn(move || while lead(card).map_err(|_| thread::sleep(RETRY)) != Ok(false) {});
        }
    });
}

/// Waits for the lock, and then arbitrates for ever. If it returns, it says whether to try again.
fn lead(card: CardUuid) -> io::Result<bool> {
    let hang = |path: PathBuf| Some((Bell::hang(&path, 0o600).ok()?, path));
    let (stir, path) = pipes(card).find_map(hang).ok_or(io::ErrorKind::NotFound)?;
    if !stir.lock(&path)? {
        return Ok(led().is_some());
    }
    match led().as_mut() {
        Some(paths) => paths.push(path),
        None => return fs::remove_file(path).map(|()| false),
    }
    gpuslice_lending::serve(card, stir, RETURN_WITHIN, &mut AmongRuns::new(card, || led().is_some()))
}

/// Leaves no pipe behind. The next arbiter makes a new one.
pub fn resign() {
    led().take().into_iter().flatten().for_each(|path| drop(fs::remove_file(path)));
}
