//! Arrays and mipmapped arrays. They take room in the card's tiled layout, and hold no data.

use simulator_cards::ffi::{In, Out};

use crate::driver::{Driver, Handle, answer, with};
use crate::error::{Error, Result, require};
use crate::process::card;

const LAYERED: u32 = 0x01;
const CUBEMAP: u32 = 0x04;
const SPARSE: u32 = 0x40;
const DEFERRED_MAPPING: u32 = 0x80;
const ALIGNMENT: u64 = 64 << 10;

pub struct Array {
    pub context: Handle,
    size: u64,
    /// None if the memory is to be mapped later.
    address: Option<u64>,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Flat {
    width: u64,
    height: u64,
    format: u32,
    channels: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Shape {
    width: u64,
    height: u64,
    depth: u64,
    format: u32,
    channels: u32,
    flags: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Requirements {
    size: u64,
    alignment: u64,
}

impl Shape {
    fn element(self) -> Result<u64> {
        require(matches!(self.channels, 1 | 2 | 4))?;
        let channel = match self.format {
            0x01 | 0x08 => 1,
            0x02 | 0x09 | 0x10 => 2,
            0x03 | 0x0a | 0x20 => 4,
            _ => return Err(Error::InvalidValue),
        };
        Ok(channel * u64::from(self.channels))
    }

    /// A tile is 64 bytes by 8 rows. Tiles are stacked up to 16 high, or up to 16 deep in a volume.
    fn size(self, levels: u32) -> Result<u64> {
        require((1..=1 << 17).contains(&self.width) && self.height <= 1 << 16 && self.depth <= 1 << 14)?;
        let (element, layered) = (self.element()?, self.flags & (LAYERED | CUBEMAP) != 0);
        let stacked = |count: u64| count.next_multiple_of(count.next_power_of_two().min(16));
        let longest = self.width.max(self.height).max(if layered { 0 } else { self.depth });
        let level = |level: u32| {
            let [width, height, depth] =
                [self.width, self.height, self.depth].map(|side| (side >> level).max(1));
            let (across, down) = ((width * element).div_ceil(64), height.div_ceil(8));
            let tiles = if self.depth == 0 || layered {
                stacked(down) * self.depth.max(1)
            } else {
                down * stacked(depth)
            };
            across * tiles * 512
        };
        Ok((0..levels.clamp(1, longest.ilog2() + 1)).map(level).sum())
    }
}

impl Driver {
    fn create_array(&mut self, shape: Shape, levels: u32) -> Result<Handle> {
        let (context, size) = (self.current()?, shape.size(levels)?);
        let backed = shape.flags & (SPARSE | DEFERRED_MAPPING) == 0;
        let address = backed.then(|| context.heap.allocate(size)).transpose()?;
        let array = Array { context: context.handle, size, address };
        Ok(self.arrays.add(array))
    }
}

entries! {
    3020 cuArrayCreate_v2(out: Out<Handle>, flat: In<Flat>) {
        let Flat { width, height, format, channels } = flat.get()?;
        answer(out, |driver| {
            driver.create_array(Shape { width, height, depth: 0, format, channels, flags: 0 }, 1)
        })
    }
    3020 cuArray3DCreate_v2(out: Out<Handle>, shape: In<Shape>) {
        answer(out, |driver| driver.create_array(shape.get()?, 1))
    }
    5000 cuMipmappedArrayCreate(out: Out<Handle>, shape: In<Shape>, levels: u32) {
        answer(out, |driver| driver.create_array(shape.get()?, levels))
    }
    2000 cuArrayDestroy | 5000 cuMipmappedArrayDestroy(array: Handle) {
        with(|driver| {
            if let Array { context, size, address: Some(address) } = driver.arrays.take(array)? {
                driver.contexts.find(context)?.heap.free(address, size);
            }
            Ok(())
        })
    }
    11060 cuArrayGetMemoryRequirements | 11060 cuMipmappedArrayGetMemoryRequirements(
        out: Out<Requirements>, array: Handle, device: i32,
    ) {
        answer(out, |driver| {
            card(device)?;
            let array = driver.arrays.find(array)?;
            require(array.address.is_none())?;
            Ok(Requirements { size: array.size.next_multiple_of(ALIGNMENT), alignment: ALIGNMENT })
        })
    }
}
