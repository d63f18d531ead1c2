//! The machine's cards, and choosing among them for a run.

use anyhow::{Context, Result, bail, ensure};
use gpuslice_api::{Bytes, CardGrant, CardUuid, Grant, Key, Settings};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

#[derive(Clone, Debug)]
pub struct Card {
    pub uuid: CardUuid,
    pub total: Bytes,
}

impl Card {
    /// Refuses a size that the card does not have, under the name of its flag.
    pub fn check_room(&self, flag: Key, size: Bytes) -> Result<()> {
        ensure!(
            size <= self.total,
            "--{}: {size} is more than the {} of card {}",
            flag.name(),
            self.total,
            self.uuid
        );
        Ok(())
    }
}

/// Starts NVML. The plain `libnvidia-ml.so` comes only with development packages.
pub fn nvml() -> Result<Nvml> {
    Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().map_err(|error| {
        let mend = match error {
            NvmlError::DriverNotLoaded => "load the driver with `modprobe nvidia`, or see `dmesg`",
            NvmlError::LibRmVersionMismatch => "the driver was upgraded while it was loaded, so reboot",
            NvmlError::NoPermission => "this user must be able to open /dev/nvidiactl",
            _ => "is the NVIDIA driver installed? A container must be given it, as with `docker run --gpus`",
        };
        anyhow::anyhow!("cannot start NVML ({error}); {mend}")
    })
}

/// Every card, in `nvidia-smi`'s order.
pub fn list(nvml: &Nvml) -> Result<Vec<Card>> {
    let read = |index| -> Result<Card> {
        let device = nvml.device_by_index(index)?;
        Ok(Card { uuid: device.uuid()?.parse()?, total: Bytes::new(device.memory_info()?.total) })
    };
    (0..nvml.device_count()?)
        .map(|index| read(index).with_context(|| format!("cannot read card {index}")))
        .collect()
}

/// The grant for a run: the cards that were `named`, or else the first of those that are `visible`.
pub fn choose(cards: &[Card], settings: &Settings, named: &[String], visible: Option<&str>) -> Result<Grant> {
    let wanted = settings.cards;
    ensure!(
        named.is_empty() || named.len() == wanted,
        "--cards is {wanted}, but --card is given {} times; leave --cards out",
        named.len()
    );
    let chosen: Vec<&Card> = match visible {
        _ if !named.is_empty() => {
            named.iter().map(|name| find(cards, name)).collect::<Result<_>>().context("--card")?
        }
        Some(list) => {
            let names = list.split(',').filter(|name| !name.trim().is_empty()).take(wanted);
            names.map(|name| find(cards, name)).collect::<Result<_>>().context("CUDA_VISIBLE_DEVICES")?
        }
        None => cards.iter().take(wanted).collect(),
    };
    let scope = if visible.is_some() { "CUDA_VISIBLE_DEVICES allows" } else { "this machine has" };
    ensure!(chosen.len() == wanted, "--cards is {wanted}, and {scope} {}", chosen.len());
    for card in &chosen {
        card.check_room(Key::Memory, settings.memory)?;
        card.check_room(Key::MemoryLimit, settings.terms.limit(settings.memory))?;
    }
    let shares = chosen.iter().map(|card| CardGrant { uuid: card.uuid, bytes: settings.memory });
    Ok(Grant::new(shares.collect()).context("--card")?.with_terms(Some(settings.terms)))
}

/// A card by its number, or by its UUID or the start of that.
fn find<'a>(cards: &'a [Card], name: &str) -> Result<&'a Card> {
    let name = name.trim();
    let is_named = |card: &&Card| {
        name.len() > "GPU-".len() && card.uuid.to_string().to_lowercase().starts_with(&name.to_lowercase())
    };
    let found: Vec<&Card> = match name.parse::<usize>() {
        Ok(number) => cards.get(number).into_iter().collect(),
        Err(_) => cards.iter().filter(is_named).collect(),
    };
    if let [card] = found[..] {
        return Ok(card);
    }
    let known: Vec<String> =
        cards.iter().enumerate().map(|(number, card)| format!("{number} ({})", card.uuid)).collect();
    bail!(
        "{name:?} does not name one card; this machine has {}",
        if known.is_empty() { "none".into() } else { known.join(", ") }
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(count: usize, named: &[&str], visible: Option<&str>) -> Result<Vec<u8>, String> {
        let card = |byte, total| Card { uuid: CardUuid([byte; 16]), total: Bytes::mib(total) };
        let settings = Settings { memory: Bytes::mib(4096), cards: count, ..Settings::default() };
        let named: Vec<String> = named.iter().map(|name| name.to_string()).collect();
        let grant =
            choose(&[card(0xa0, 8192), card(0xa1, 8192), card(0xb2, 2048)], &settings, &named, visible);
        grant
            .map(|grant| grant.cards().iter().map(|card| card.uuid.0[0]).collect())
            .map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn named_cards_come_before_visible_ones_and_those_before_the_first() {
        assert_eq!(chosen(1, &[], None), Ok(vec![0xa0]));
        assert_eq!(chosen(1, &[], Some("1,0")), Ok(vec![0xa1]));
        assert_eq!(chosen(2, &["GPU-A1", "0"], Some("2")), Ok(vec![0xa1, 0xa0]));
    }

    #[test]
    fn a_bad_choice_is_refused_with_its_cause() {
        for (result, cause) in [
            (chosen(1, &["3"], None), "does not name one card"),
            (chosen(1, &["GPU-a"], None), "does not name one card"),
            (chosen(2, &["0", "0"], None), "twice"),
            (chosen(1, &["2"], None), "more than the 2048 MiB"),
            (chosen(4, &[], None), "this machine has 3"),
            (chosen(1, &[], Some("")), "CUDA_VISIBLE_DEVICES allows 0"),
        ] {
            assert!(result.as_ref().is_err_and(|message| message.contains(cause)), "{result:?}");
        }
    }
}
