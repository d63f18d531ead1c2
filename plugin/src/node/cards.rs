//! Finding the node's cards. This is the only module that calls NVML.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use gpuslice_api::{Bytes, CardUuid};
use nvml_wrapper::Nvml;

use super::driver::{Driver, NVML_FILE};

/// One of the node's cards.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    pub uuid: CardUuid,
    /// The number in its device node's name.
    pub minor: u32,
    /// Its memory, less what the driver reserves for itself.
    pub usable: Bytes,
}

/// Lists the cards. One that does not answer is left out, and does not take the others with it.
pub fn discover(driver: &Driver) -> anyhow::Result<Vec<Card>> {
    let (library, advice) = match driver {
        Driver::NvidiaRuntime => (
            PathBuf::from(NVML_FILE),
            "if this node has a card, run the plugin under NVIDIA's runtime (the chart's node.runtimeClassName)",
        ),
        Driver::Folder { libraries, .. } => (
            libraries.join(NVML_FILE),
            "check the chart's driver.libraryDir, and that this container may open the device nodes",
        ),
    };
    let nvml = Nvml::builder()
        .lib_path(library.as_os_str())
        .init()
        .with_context(|| format!("cannot start {}; {advice}", library.display()))?;
    let mut cards = Vec::new();
    for index in 0..nvml.device_count().context("cannot count the cards")? {
        match describe(&nvml, index) {
            Ok(card) => {
                tracing::info!("card {index} is {}, with {} for pods", card.uuid, card.usable);
                cards.push(card);
            }
            Err(error) => tracing::warn!("card {index} is left out: {error:#}"),
        }
    }
    ensure!(!cards.is_empty(), "the driver lists no usable card");
    Ok(cards)
}

fn describe(nvml: &Nvml, index: u32) -> anyhow::Result<Card> {
    let device = nvml.device_by_index(index).context("cannot open it")?;
    let memory = device.memory_info().context("cannot read its memory size")?;
    Ok(Card {
        uuid: device.uuid().context("cannot read its UUID")?.parse()?,
        minor: device.minor_number().context("cannot read its device number")?,
        usable: Bytes::new(memory.total) - Bytes::new(memory.reserved),
    })
}
