//! Questions about devices, which need no context.

use simulator_cards::CARD_NAME;
use simulator_cards::ffi::Out;

use crate::error::{Error, Result, require};
use crate::process::{card, process};

pub const MULTIPROCESSORS: u32 = 132;
pub const THREADS_PER_MULTIPROCESSOR: u32 = 2048;
pub const THREADS_PER_BLOCK: u32 = 1024;
pub const SHARED_PER_BLOCK: u32 = 48 << 10;

/// An H100's figures. Attributes that are not modelled read as 0, which means "unsupported".
fn attribute(attribute: u32, device: i32) -> Result<u32> {
    let card = card(device)?;
    require((1..148).contains(&attribute))?;
    Ok(match attribute {
        1..=3 => THREADS_PER_BLOCK,
        4 => 64,              // block depth
        5 => i32::MAX as u32, // grid width
        6 | 7 => 65535,       // grid height and depth
        8 => SHARED_PER_BLOCK,
        10 => 32,  // warp size
        14 => 512, // texture alignment
        16 => MULTIPROCESSORS,
        33 => card.index as u32 + 1, // PCI bus
        39 => THREADS_PER_MULTIPROCESSOR,
        75 => 9, // compute capability, major
        // Unified addressing, managed memory, virtual memory and its descriptors, pools, deferred mapping.
        41 | 83 | 102 | 103 | 115 | 121 => 1,
        _ => 0,
    })
}

entries! {
    2000 cuDeviceGetCount(out: Out<i32>) { Ok(out.set(process()?.visible.len() as i32)?) }
    2000 cuDeviceGet(out: Out<i32>, ordinal: i32) {
        card(ordinal)?;
        Ok(out.set(ordinal)?)
    }
    2000 cuDeviceGetName(out: Out<u8>, room: i32, device: i32) {
        card(device)?;
        Ok(out.set_text(CARD_NAME, usize::try_from(room).or(Err(Error::InvalidValue))?)?)
    }
    9020 cuDeviceGetUuid | 11040 cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: i32) {
        Ok(out.set(card(device)?.uuid())?)
    }
    2000 cuDeviceTotalMem(out: Out<u32>, device: i32) {
        Ok(out.set(card(device)?.capacity().try_into().unwrap_or(u32::MAX))?)
    }
    3020 cuDeviceTotalMem_v2(out: Out<u64>, device: i32) { Ok(out.set(card(device)?.capacity())?) }
    2000 cuDeviceGetAttribute(out: Out<u32>, which: u32, device: i32) {
        Ok(out.set(attribute(which, device)?)?)
    }
}
