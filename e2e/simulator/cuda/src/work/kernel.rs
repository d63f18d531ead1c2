//! The built-in kernels. The conformance program has the same ones in PTX, for the real card.

use crate::driver::{Driver, Handle};
use crate::error::{Error, Result};

/// The stack frame of `sim_big_frame`.
const BIG_FRAME: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kernel {
    Nop,
    Add,
    Shape,
    Spin,
    Work,
    BigFrame,
    Recurse,
    Malloc,
}

impl Kernel {
    pub fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"sim_nop" => Self::Nop,
            b"sim_add" => Self::Add,
            b"sim_shape" => Self::Shape,
            b"sim_spin" => Self::Spin,
            b"sim_work" => Self::Work,
            b"sim_big_frame" => Self::BigFrame,
            b"sim_recurse" => Self::Recurse,
            b"sim_malloc" => Self::Malloc,
            _ => return None,
        })
    }

    /// The size of each parameter. They are in an order that needs no padding.
    pub fn parameters(self) -> &'static [usize] {
        match self {
            Self::Nop => &[],
            Self::Add => &[8, 4, 4],
            Self::Shape | Self::BigFrame | Self::Malloc => &[8],
            Self::Spin | Self::Work => &[4],
            Self::Recurse => &[8, 4],
        }
    }
}

#[derive(Clone)]
pub struct Launch {
    pub kernel: Kernel,
    /// The grid, the block and the dynamic shared memory.
    pub shape: [u32; 7],
    pub arguments: [u64; 3],
}

impl Driver {
    /// A launch that cannot have its stack fails at once. A kernel that goes wrong fails later calls.
    pub fn run_kernel(&mut self, stream: Handle, launch: &Launch) -> Result {
        let limits = &mut self.context_of(stream)?.limits;
        if launch.kernel == Kernel::BigFrame && limits.stack() < BIG_FRAME {
            limits.set_stack(BIG_FRAME)?;
        }
        if launch.kernel == Kernel::Malloc {
            limits.use_heap()?;
        }
        let stack = limits.stack();
        if self.execute(stream, launch, stack).is_err() {
            self.context_of(stream)?.fault = Some(Error::IllegalAddress);
        }
        Ok(())
    }

    fn execute(&mut self, stream: Handle, launch: &Launch, stack: u64) -> Result {
        let (regions, [first, second, third]) = (&self.regions, launch.arguments);
        match launch.kernel {
            Kernel::Nop => Ok(()),
            Kernel::Add => regions.stream(first, second * 4, |done, piece| {
                for word in piece.as_chunks_mut().0 {
                    *word = u32::from_le_bytes(*word).wrapping_add(third as u32).to_le_bytes();
                }
                regions.write(first + done, piece)
            }),
            Kernel::Shape => regions.write(first, launch.shape.map(u32::to_le_bytes).as_flattened()),
            Kernel::Spin => self.occupy(stream, first * 1_000_000, false),
            Kernel::Work => self.occupy(stream, first * 1000, true),
            Kernel::BigFrame => regions.write(first, &(BIG_FRAME as u32).to_le_bytes()),
            Kernel::Malloc => regions.write(first, &1u32.to_le_bytes()),
            Kernel::Recurse if stack == 0 => Err(Error::IllegalAddress),
            Kernel::Recurse => {
                let (fibonacci, _) = (0..second).fold((0u32, 1u32), |(a, b), _| (b, a.wrapping_add(b)));
                regions.write(first, &fibonacci.to_le_bytes())
            }
        }
    }
}
