//! Finding cards, and asking about one.

use simulator_cards::ffi::{In, Out};
use simulator_cards::{CARD_NAME, Card, Condition};

use crate::error::{Error, Result};
use crate::session::{answer, machine};

/// An `nvmlDevice_t`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Device(usize);

impl Device {
    const FIRST: usize = 0x4e56_0000;

    fn of(card: Card) -> Self {
        Self(Self::FIRST + card.index)
    }

    pub fn card(self) -> Result<Card> {
        let card = machine()?.cards().nth(self.0.wrapping_sub(Self::FIRST)).ok_or(Error::InvalidArgument)?;
        if card.condition() == Condition::Lost { Err(Error::GpuLost) } else { Ok(card) }
    }

    fn card_with_memory(self) -> Result<Card> {
        Some(self.card()?)
            .filter(|card| card.condition() != Condition::NoMemoryQuery)
            .ok_or(Error::NotSupported)
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct MemoryV2 {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

const MEMORY_V2: u32 = 2 << 24 | size_of::<MemoryV2>() as u32;

#[repr(C)]
#[derive(Clone, Copy)]
struct Field {
    id: u32,
    scope: u32,
    times: [i64; 2],
    kind: u32,
    code: u32,
    value: u64,
}

/// The only field that there is. Its value is of kind 1, an unsigned int, and 1 asks for a reset.
const RECOVERY_ACTION: u32 = 230;

fn count(out: Out<u32>) -> Result {
    Ok(out.set(machine()?.visible_cards().count() as u32)?)
}

fn by_index(index: u32, out: Out<Device>) -> Result {
    let card = machine()?.visible_cards().nth(index as usize).ok_or(Error::InvalidArgument)?;
    Device::of(card).card()?;
    Ok(out.set(Device::of(card))?)
}

entries! {
    nvmlDeviceGetCount(out: Out<u32>) { count(out) }
    nvmlDeviceGetCount_v2(out: Out<u32>) { count(out) }
    nvmlDeviceGetHandleByIndex(index: u32, out: Out<Device>) { by_index(index, out) }
    nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out<Device>) { by_index(index, out) }
    nvmlDeviceGetHandleByUUID(uuid: In<u8>, out: Out<Device>) {
        let uuid = uuid.text()?;
        let card = machine()?.visible_cards().find(|card| card.uuid_text().as_bytes() == uuid);
        Ok(out.set(Device::of(card.ok_or(Error::NotFound)?))?)
    }
    nvmlDeviceGetUUID(device: Device, out: Out<u8>, room: u32) {
        answer(out, room, &device.card()?.uuid_text())
    }
    nvmlDeviceGetName(device: Device, out: Out<u8>, room: u32) {
        device.card()?;
        answer(out, room, CARD_NAME)
    }
    nvmlDeviceGetIndex(device: Device, out: Out<u32>) {
        let minor = device.card()?.index;
        Ok(out.set(machine()?.visible_cards().filter(|card| card.index < minor).count() as u32)?)
    }
    nvmlDeviceGetMinorNumber(device: Device, out: Out<u32>) { Ok(out.set(device.card()?.index as u32)?) }

    // The first version counts what the driver reserves as used.
    nvmlDeviceGetMemoryInfo(device: Device, out: Out<Memory>) {
        let card = device.card_with_memory()?;
        let free = card.free();
        Ok(out.set(Memory { total: card.total(), free, used: card.total() - free })?)
    }
    nvmlDeviceGetMemoryInfo_v2(device: Device, out: Out<MemoryV2>) {
        let card = device.card_with_memory()?;
        if out.cast::<u32>().get()? != MEMORY_V2 {
            return Err(Error::FunctionNotFound);
        }
        let (total, capacity, free) = (card.total(), card.capacity(), card.free());
        Ok(out.set(MemoryV2 {
            version: MEMORY_V2,
            total,
            reserved: total - capacity,
            free,
            used: capacity - free,
        })?)
    }
    nvmlDeviceGetUtilizationRates(device: Device, out: Out<[u32; 2]>) {
        Ok(out.set([if device.card()?.is_busy() { 100 } else { 0 }, 0])?)
    }
    nvmlDeviceGetMigMode(device: Device, current: Out<u32>, pending: Out<u32>) {
        let mode = (device.card()?.condition() == Condition::Mig).into();
        current.set(mode)?;
        Ok(pending.set(mode)?)
    }
    nvmlDeviceGetComputeMode(device: Device, out: Out<u32>) {
        let is_exclusive = device.card()?.condition() == Condition::Exclusive;
        Ok(out.set(if is_exclusive { 3 } else { machine()?.settings.compute_mode as u32 })?)
    }
    nvmlDeviceGetFieldValues(device: Device, count: i32, out: Out<Field>) {
        let (value, mut out) = ((device.card()?.condition() == Condition::ResetRequired).into(), out);
        for _ in 0..count {
            let field = out.get()?;
            let code = if field.id == RECOVERY_ACTION { 0 } else { Error::NotSupported as u32 };
            out.set(Field { kind: 1, code, value, ..field })?;
            out = out.next()?;
        }
        Ok(())
    }
}
