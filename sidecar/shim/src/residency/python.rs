//! Running `frameworks.py` in the process's own Python, if it has one (3.8 or later).

use std::ffi::{CStr, CString};

use gpuslice_ledger::Outcome;

use crate::os::{arch, loader};

const SOURCE: &str = include_str!("frameworks.py");
/// Where the script's globals are kept, in the interpreter's dictionary for extensions.
const KEY: &CStr = c"gpuslice";
const FILE_INPUT: usize = 257;

/// A function of Python's C API.
#[derive(Clone, Copy)]
struct Api(usize);

impl Api {
    fn call(self, arguments: &[usize]) -> usize {
        let argument = |at: usize| arguments.get(at).copied().unwrap_or(0);
        // SAFETY: each use below passes what `Python.h` declares, and holds the GIL where that is required.
        unsafe { arch::call_as_outermost(argument(0), argument(1), argument(2), self.0) }
    }

    /// For a function that returns an object, or null.
    fn object(self, arguments: &[usize]) -> Option<usize> {
        Some(self.call(arguments)).filter(|object| *object != 0)
    }

    /// For a function that returns a C `int`.
    fn int(self, arguments: &[usize]) -> i32 {
        self.call(arguments) as i32
    }
}

macro_rules! interpreter {
    ($($field:ident = $($name:literal)or+,)*) => {
        /// The C API. All of it is looked up first: the loader's lock must not be awaited with the GIL held.
        pub struct Interpreter { $($field: Api,)* }

        impl Interpreter {
            fn find() -> Option<Self> {
                Some(Self { $($field: Api([$($name),+].into_iter().find_map(loader::find_first)?.get()),)* })
            }
        }
    };
}

interpreter! {
    is_initialized = c"Py_IsInitialized",
    is_finalizing = c"Py_IsFinalizing" or c"_Py_IsFinalizing",
    take_gil = c"PyGILState_Ensure",
    release_gil = c"PyGILState_Release",
    clear_error = c"PyErr_Clear",
    main = c"PyInterpreterState_Main",
    store = c"PyInterpreterState_GetDict",
    new_dictionary = c"PyDict_New",
    get = c"PyDict_GetItemString",
    put = c"PyDict_SetItemString",
    builtins = c"PyEval_GetBuiltins",
    modules = c"PyImport_GetModuleDict",
    compile = c"Py_CompileString",
    evaluate = c"PyEval_EvalCode",
    release = c"Py_DecRef",
}

fn text(text: &CStr) -> usize {
    text.as_ptr() as usize
}

/// Runs `work` with the GIL, unless there is no interpreter or it is shutting down.
pub fn with_interpreter<T>(work: impl FnOnce(&Interpreter) -> T) -> Option<T> {
    let python = Interpreter::find()?;
    if python.is_initialized.int(&[]) == 0 || python.is_finalizing.int(&[]) != 0 {
        return None;
    }
    let state = python.take_gil.call(&[]);
    let result = work(&python);
    python.release_gil.call(&[state]);
    Some(result)
}

/// Whether there is an interpreter, and the calling thread does not hold its GIL.
pub fn another_thread_can_run() -> bool {
    let check = loader::find_first(c"PyGILState_Check");
    loader::clear_error();
    check.is_some_and(|check| Api(check.get()).int(&[]) == 0)
}

impl Interpreter {
    /// Calls a function of the script with a list of devices.
    pub fn call(&self, function: &str, devices: &[i32]) -> Outcome {
        if self.runs(&format!("guarded({function}, {devices:?})")) { Outcome::Done } else { Outcome::Failed }
    }

    /// Whether a function of the script returns true.
    pub fn is_true(&self, function: &str) -> bool {
        self.runs(&format!("if not {function}(): raise LookupError"))
    }

    /// Whether a statement raises nothing.
    fn runs(&self, statement: &str) -> bool {
        let ran = self.globals().and_then(|globals| self.execute(statement, globals)).is_some();
        self.clear_error.call(&[]);
        ran
    }

    /// The script's globals, which are made on first use and end with the interpreter.
    fn globals(&self) -> Option<usize> {
        let store = self.store.object(&[self.main.object(&[])?])?;
        if let Some(globals) = self.get.object(&[store, text(KEY)]) {
            return Some(globals);
        }
        let put = |dictionary, key, value| (self.put.int(&[dictionary, text(key), value]) == 0).then_some(());
        let globals = self.new_dictionary.object(&[])?;
        let made = put(globals, c"__builtins__", self.builtins.object(&[])?)
            .and_then(|()| put(globals, c"modules", self.modules.object(&[])?))
            .and_then(|()| self.execute(SOURCE, globals))
            .and_then(|()| put(store, KEY, globals));
        self.release.call(&[globals]);
        made.map(|()| globals)
    }

    fn execute(&self, source: &str, globals: usize) -> Option<()> {
        let source = CString::new(source).ok()?;
        let code = self.compile.object(&[text(&source), text(c"<gpuslice>"), FILE_INPUT])?;
        let result = self.evaluate.object(&[code, globals, globals]);
        self.release.call(&[code]);
        self.release.call(&[result?]);
        Some(())
    }
}
