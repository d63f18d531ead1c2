//! Each thread's stack of contexts. These calls take no lock, and work while the process is checkpointed.

use std::cell::Cell;

use simulator_cards::ffi::Out;

use crate::driver::Handle;
use crate::error::{Error, Result, require};
use crate::process::process;

const DEPTH: usize = 64;

// Neither has a destructor, so calls from exit handlers find them intact.
thread_local! {
    static STACK: [Cell<Handle>; DEPTH] = const { [const { Cell::new(0) }; DEPTH] };
    static HEIGHT: Cell<usize> = const { Cell::new(0) };
}

pub fn get() -> Option<Handle> {
    let top = HEIGHT.get().checked_sub(1)?;
    Some(STACK.with(|stack| stack[top].get()))
}

pub fn push(handle: Handle) -> Result {
    STACK.with(|stack| stack.get(HEIGHT.get()).map(|top| top.set(handle))).ok_or(Error::OutOfMemory)?;
    HEIGHT.set(HEIGHT.get() + 1);
    Ok(())
}

pub fn pop() -> Option<Handle> {
    get().inspect(|_| HEIGHT.set(HEIGHT.get() - 1))
}

entries! {
    4000 cuCtxGetCurrent(out: Out<Handle>) {
        process()?;
        Ok(out.set(get().unwrap_or(0))?)
    }
    4000 cuCtxSetCurrent(handle: Handle) {
        process()?;
        pop();
        if handle == 0 { Ok(()) } else { push(handle) }
    }
    2000 cuCtxPushCurrent | 4000 cuCtxPushCurrent_v2(handle: Handle) {
        process()?;
        require(handle != 0)?;
        push(handle)
    }
    2000 cuCtxPopCurrent | 4000 cuCtxPopCurrent_v2(out: Out<Handle>) {
        process()?;
        out.offer(pop().ok_or(Error::InvalidContext)?);
        Ok(())
    }
}
