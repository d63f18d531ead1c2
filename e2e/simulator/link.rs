//! The build script of both stand-in libraries: it links them the way a driver is linked.

fn main() {
    let soname = match std::env::var("CARGO_PKG_NAME").as_deref() {
        Ok("simulator-cuda") => "libcuda.so.1",
        _ => "libnvidia-ml.so.1",
    };
    println!("cargo::rerun-if-changed=../link.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname}");
    // A preloaded library must not capture the references that the library makes to itself.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    // The library's thread and fork handler outlive any `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // With the unwinder built in, an image needs nothing but glibc.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
}
