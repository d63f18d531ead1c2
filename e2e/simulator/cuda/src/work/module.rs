//! Modules. No code is read from an image: any text will do, and every module has the built-in kernels.
//! A module costs what its PTX declares as global byte arrays.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use simulator_cards::ffi::{In, Out};

use super::kernel::Kernel;
use crate::driver::{Driver, Handle, Table, answer, with};
use crate::error::{Error, Result};

#[derive(Default)]
pub struct Modules {
    modules: Table<Module>,
    /// Each function's module and kernel.
    functions: Table<(Handle, Kernel)>,
}

struct Module {
    context: Handle,
    /// The address and the size of its globals.
    globals: Option<(u64, u64)>,
}

impl Modules {
    pub fn drop_context(&mut self, context: Handle) {
        self.modules.retain(|_, module| module.context != context);
        self.functions.retain(|_, (module, _)| self.modules.contains_key(module));
    }

    /// A function's kernel, which can only be launched in the context that loaded it.
    pub fn kernel(&mut self, function: Handle, context: Handle) -> Result<Kernel> {
        let (module, kernel) = *self.functions.find(function)?;
        if self.modules.find(module)?.context == context { Ok(kernel) } else { Err(Error::InvalidHandle) }
    }
}

/// Adds up declarations such as `.global .b8 table[1024];`.
fn size_of_globals(image: &[u8]) -> u64 {
    let size = |statement: &str| {
        let (declaration, count) = statement.trim_end().strip_suffix(']')?.rsplit_once('[')?;
        let has = |word| declaration.split_whitespace().any(|found| found == word);
        count.parse().ok().filter(|_| has(".global") && has(".b8"))
    };
    String::from_utf8_lossy(image).split(';').filter_map(size).fold(0, u64::saturating_add)
}

impl Driver {
    fn load(&mut self, image: &[u8]) -> Result<Handle> {
        let (context, size) = (self.current()?, size_of_globals(image));
        let globals = if size > 0 { Some((context.heap.allocate(size)?, size)) } else { None };
        let module = Module { context: context.handle, globals };
        Ok(self.modules.modules.add(module))
    }
}

entries! {
    2000 cuModuleLoad(out: Out<Handle>, path: In<u8>) {
        let image = std::fs::read(OsStr::from_bytes(path.text()?)).or(Err(Error::FileNotFound))?;
        answer(out, |driver| driver.load(&image))
    }
    2000 cuModuleLoadData | 2000 cuModuleLoadFatBinary(out: Out<Handle>, image: In<u8>) {
        answer(out, |driver| driver.load(image.text()?))
    }
    2010 cuModuleLoadDataEx(out: Out<Handle>, image: In<u8>, _count: u32, _options: usize, _values: usize) {
        answer(out, |driver| driver.load(image.text()?))
    }
    2000 cuModuleUnload(handle: Handle) {
        with(|driver| {
            if let Module { context, globals: Some((address, size)) } = driver.modules.modules.take(handle)? {
                driver.contexts.find(context)?.heap.free(address, size);
            }
            driver.modules.functions.retain(|_, (module, _)| *module != handle);
            Ok(())
        })
    }
    2000 cuModuleGetFunction(out: Out<Handle>, module: Handle, name: In<u8>) {
        answer(out, |driver| {
            driver.modules.modules.find(module)?;
            let wanted = (module, Kernel::named(name.text()?).ok_or(Error::NotFound)?);
            let known = driver.modules.functions.iter().find(|&(_, function)| *function == wanted);
            Ok(known.map(|(&handle, _)| handle).unwrap_or_else(|| driver.modules.functions.add(wanted)))
        })
    }
}
