//! A hooked call, and its arguments as the types that a hook declares.

use std::ffi::{CStr, c_char};

use gpuslice_api::Bytes;

use crate::driver::MAX_WORDS;
use crate::driver::cuda::{Context, Device, Handle, Stream};
use crate::driver::status::Result;
use crate::driver::table::Function;
use crate::os::arch::REGISTER_WORDS;

/// A call that the program has made to the driver.
pub struct Call {
    function: Function,
    registers: *const [usize; REGISTER_WORDS],
    stack: *const usize,
}

impl Call {
    /// # Safety
    /// These must be the arguments of a call to `function`, which must outlast the result.
    pub unsafe fn new(function: Function, registers: &[usize; REGISTER_WORDS], stack: *const usize) -> Self {
        Self { function, registers, stack }
    }

    pub fn function(&self) -> Function {
        self.function
    }

    /// An argument as it was passed. The high half of a 32-bit one is not defined.
    #[inline(always)]
    pub fn word(&self, at: usize) -> usize {
        // SAFETY: the registers outlast the call, and the table says how many words are on the stack.
        unsafe {
            match at.checked_sub(REGISTER_WORDS) {
                None => self.registers.cast::<usize>().add(at).read(),
                Some(at) if at < self.function.stack_words() => self.stack.add(at).read(),
                Some(_) => 0,
            }
        }
    }

    /// Makes the call, unchanged.
    #[inline(always)]
    pub fn forward(&self) -> Result {
        if self.function.stack_words() > 0 {
            return self.forward_with_stack();
        }
        // SAFETY: these are the program's own arguments for this function.
        unsafe { self.function.call(&*self.registers) }
    }

    /// Makes the call with another value for one argument.
    pub fn forward_with(&self, changed: usize, word: usize) -> Result {
        let words =
            std::array::from_fn::<_, MAX_WORDS, _>(|at| if at == changed { word } else { self.word(at) });
        // SAFETY: the others are the program's own, and hooks replace only a handle or an address on the card.
        unsafe { self.function.call(&words) }
    }

    /// A structure that is passed by value, and so lies on the stack.
    ///
    /// # Safety
    /// The function must take one such structure, and nothing else on the stack.
    pub unsafe fn by_value<T: Copy>(&self) -> T {
        // SAFETY: the caller vouches for it.
        unsafe { self.stack.cast::<T>().read_unaligned() }
    }

    #[cold]
    fn forward_with_stack(&self) -> Result {
        // SAFETY: as above.
        unsafe { self.function.call(&std::array::from_fn::<_, MAX_WORDS, _>(|at| self.word(at))) }
    }
}

/// A pointer argument, which may be null or unaligned.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer<T>(*mut T);

impl<T: Copy> Pointer<T> {
    /// The same place, where the driver writes a `U` for this call.
    pub fn cast<U>(&self) -> Pointer<U> {
        Pointer(self.0.cast())
    }

    /// An item of the array here, which must have that many.
    pub fn item(&self, at: usize) -> Self {
        Self(if self.0.is_null() { self.0 } else { self.0.wrapping_add(at) })
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn read(&self) -> Option<T> {
        // SAFETY: `Argument::take` was promised that a pointer here is valid for the call.
        (!self.0.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    pub fn write(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: as above, and hooks write only where the driver does.
            unsafe { self.0.write_unaligned(value) }
        }
    }
}

impl Pointer<c_char> {
    /// The string here, which must be a C string argument or one that the driver has written.
    pub fn text(&self) -> Option<&CStr> {
        // SAFETY: as for `read`, and the driver would read as far.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }

    /// Writes what the driver once wrote into a buffer of the same length.
    pub fn write_bytes(&self, bytes: &[u8]) {
        (0..)
            .zip(bytes)
            .filter(|_| !self.0.is_null())
            .for_each(|(at, byte)| Self(self.0.wrapping_add(at)).write(*byte as c_char));
    }
}

/// A type that a hook can take in an argument's place.
pub trait Argument {
    /// # Safety
    /// The word must be an argument of this type, and the result must not outlive the call.
    unsafe fn take(word: usize, function: Function) -> Self;
}

macro_rules! arguments {
    ($($type:ty => $convert:expr,)*) => {$(
        impl Argument for $type {
            unsafe fn take(word: usize, function: Function) -> Self {
                $convert(word, function)
            }
        }
    )*};
}

arguments! {
    u32 => |word, _| word as u32,
    u64 => |word, _| word as u64,
    Bytes => |word, _| Bytes::new(word as u64),
    Device => |word, _| Device(word as i32),
    Context => |word, _| Context(word),
    Handle => |word, _| Handle(word),
    Stream => |word, function| Stream(word).as_seen_by(function),
}

impl<T> Argument for Pointer<T> {
    unsafe fn take(word: usize, _: Function) -> Self {
        Self(word as *mut T)
    }
}

/// A function that takes a call and then the first few of its arguments.
pub trait Hook<Arguments> {
    /// # Safety
    /// The hook's parameters must be those of the called function.
    unsafe fn run(self, call: &Call) -> Result;
}

macro_rules! hooks {
    ($(($($type:ident $at:literal)*))*) => {$(
        impl<$($type: Argument,)* F: FnOnce(&Call, $($type),*) -> Result> Hook<($($type,)*)> for F {
            #[inline]
            #[allow(unused_unsafe)]
            unsafe fn run(self, call: &Call) -> Result {
                // SAFETY: the caller vouches for the types, and the values end with the hook.
                unsafe { self(call, $($type::take(call.word($at), call.function)),*) }
            }
        }
    )*};
}

hooks!(() (A 0) (A 0 B 1) (A 0 B 1 C 2) (A 0 B 1 C 2 D 3));
