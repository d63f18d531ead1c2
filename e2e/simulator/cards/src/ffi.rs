//! Pointer arguments of the C entry points.
//!
//! Rust code cannot construct these types: a value only ever arrives from a C caller, who promises what
//! the driver's headers ask, namely a null pointer or one to as many items as the call describes. That
//! promise is what makes their safe methods sound.

use std::ffi::CStr;
use std::slice;

/// A pointer that the call reads.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct In<T>(*const T);

/// A pointer that the call writes, and may read.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Out<T>(*mut T);

/// The caller passed a null pointer.
#[derive(Debug)]
pub struct Null;

impl<T: Copy> In<T> {
    /// The item.
    pub fn get(self) -> Result<T, Null> {
        self.items(1).map(|items| items[0])
    }

    /// The array, whose length is another argument of the call.
    pub fn items(&self, count: usize) -> Result<&[T], Null> {
        match (count, self.0.is_null()) {
            (0, _) => Ok(&[]),
            (_, true) => Err(Null),
            // SAFETY: the caller promised `count` items for the length of the call.
            _ => Ok(unsafe { slice::from_raw_parts(self.0, count) }),
        }
    }

    /// The same pointer, where the call's other arguments say what it points to.
    pub fn cast<U>(self) -> In<U> {
        In(self.0.cast())
    }
}

impl In<u8> {
    /// The C string, without its terminator.
    pub fn text(&self) -> Result<&[u8], Null> {
        // SAFETY: the caller promised a terminated string for the length of the call.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0.cast()) }.to_bytes()).ok_or(Null)
    }
}

impl<T: Copy> Out<T> {
    /// Fails on null, for calls that must check before they act.
    pub fn check(self) -> Result<(), Null> {
        if self.0.is_null() { Err(Null) } else { Ok(()) }
    }

    /// The item that the caller put there.
    pub fn get(self) -> Result<T, Null> {
        In(self.0.cast_const()).get()
    }

    /// Writes the item.
    pub fn set(self, value: T) -> Result<(), Null> {
        self.set_items(0, &[value])
    }

    /// Writes the item if the caller asked for it.
    pub fn offer(self, value: T) {
        let _ = self.set(value);
    }

    /// Writes part of the array, whose length is another argument of the call.
    pub fn set_items(self, first: usize, values: &[T]) -> Result<(), Null> {
        if !values.is_empty() {
            self.check()?;
            // SAFETY: the caller promised room for these items, in memory that is not ours.
            unsafe { self.0.add(first).copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        }
        Ok(())
    }

    /// The same pointer, where the call's other arguments say what it points to.
    pub fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }

    /// What follows the item, where the item says what that is.
    pub fn next<U>(self) -> Result<Out<U>, Null> {
        self.check().map(|()| Out(self.0.wrapping_add(1).cast()))
    }
}

impl Out<u8> {
    /// Writes as much of a C string as fits in `room` bytes.
    pub fn set_text(self, text: &str, room: usize) -> Result<(), Null> {
        let length = text.len().min(room.checked_sub(1).ok_or(Null)?);
        self.set_items(0, &text.as_bytes()[..length])?;
        self.set_items(length, &[0])
    }
}
