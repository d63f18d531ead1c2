//! The macro that declares entry points, for both the linker and `cuGetProcAddress`.

/// One exported function.
pub struct Entry {
    pub symbol: &'static str,
    /// The first CUDA version for which `cuGetProcAddress` chooses it.
    pub since: i32,
    pub address: *const (),
}

/// Exports C functions, and lists them in the module's `ENTRIES`.
///
/// Each is written `VERSION symbol(arguments) { body }`. Further `| VERSION symbol` pairs share the body
/// but are functions of their own. A body is a `Result`, whose error becomes the return code, and may
/// use `DEFAULT`, the stream that a null handle means in that variant.
macro_rules! entries {
    ($($($since:literal $name:ident)|+ ($($arguments:tt)*) $body:block)*) => {
        $(entries!(@variants [$($name)+] ($($arguments)*) $body);)*

        pub const ENTRIES: &[$crate::entry::Entry] = &[$($(
            $crate::entry::Entry { symbol: stringify!($name), since: $since, address: $name as *const () },
        )+)*];
    };
    (@variants [$($name:ident)+] $arguments:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name $arguments -> u32 {
            #[allow(dead_code)]
            const DEFAULT: $crate::work::stream::StreamArg =
                $crate::work::stream::StreamArg::default_of(stringify!($name));
            // Keeps the compiler from folding functions with equal bodies into one address.
            std::hint::black_box(stringify!($name));
            $crate::error::code(|| $body)
        }
    )+};
}

/// Whether a symbol is the variant for per-thread default streams.
pub const fn is_per_thread(symbol: &str) -> bool {
    matches!(symbol.as_bytes(), [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's'])
}
