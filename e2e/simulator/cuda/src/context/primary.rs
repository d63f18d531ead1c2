//! Each device's primary context, which lives while it is retained and always has the same handle.

use simulator_cards::Card;
use simulator_cards::ffi::Out;

use crate::driver::{Driver, Handle, answer, new_handle, peek, with};
use crate::error::{Error, Result};
use crate::process::card;

pub struct Primary {
    pub handle: Handle,
    retained: u32,
    flags: u32,
}

impl Default for Primary {
    fn default() -> Self {
        Self { handle: new_handle(), retained: 0, flags: 0 }
    }
}

impl Driver {
    pub fn retain_primary(&mut self, card: Card) -> Result<Handle> {
        let Primary { handle, flags, .. } = self.primaries[card.index];
        if !self.contexts.contains_key(&handle) {
            self.create_context(handle, card, flags)?;
        }
        self.primaries[card.index].retained += 1;
        Ok(handle)
    }

    pub fn release_primary(&mut self, card: Card) -> Result {
        let retained = &mut self.primaries[card.index].retained;
        *retained = retained.checked_sub(1).ok_or(Error::InvalidContext)?;
        if *retained == 0 { self.reset_primary(card) } else { Ok(()) }
    }

    fn reset_primary(&mut self, card: Card) -> Result {
        let handle = self.primaries[card.index].handle;
        if self.contexts.contains_key(&handle) { self.destroy_context(handle) } else { Ok(()) }
    }
}

entries! {
    7000 cuDevicePrimaryCtxRetain(out: Out<Handle>, device: i32) {
        answer(out, |driver| driver.retain_primary(card(device)?))
    }
    7000 cuDevicePrimaryCtxRelease | 11000 cuDevicePrimaryCtxRelease_v2(device: i32) {
        with(|driver| driver.release_primary(card(device)?))
    }
    7000 cuDevicePrimaryCtxReset | 11000 cuDevicePrimaryCtxReset_v2(device: i32) {
        with(|driver| driver.reset_primary(card(device)?))
    }
    7000 cuDevicePrimaryCtxSetFlags | 11000 cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) {
        with(|driver| {
            driver.primaries[card(device)?.index].flags = flags;
            Ok(())
        })
    }
    7000 cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) {
        peek(|driver| {
            let primary = &driver.primaries[card(device)?.index];
            flags.set(primary.flags)?;
            Ok(active.set(driver.contexts.contains_key(&primary.handle).into())?)
        })
    }
}
