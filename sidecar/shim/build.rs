//! Turns `functions.txt` into the stubs, the tables that describe them and the dispatch to their hooks.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

/// Stubs with no name, for functions that are newer than the table.
const SPARES: usize = 192;
/// What PyTorch calls for each kernel. These share the page of the peeking stubs.
const HOT: [&str; 8] = [
    "cuCtxGetId",
    "cuDeviceGetAttribute",
    "cuKernelGetAttribute",
    "cuLaunchKernel",
    "cuLaunchKernelEx",
    "cuStreamGetCaptureInfo_v2",
    "cuStreamGetCaptureInfo_v3",
    "cuStreamIsCapturing",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=functions.txt");
    let table = fs::read_to_string("functions.txt")?;
    let rows: Vec<Vec<&str>> =
        table.lines().filter(|line| !line.starts_with('#')).map(|line| line.split(' ').collect()).collect();
    if !rows.is_sorted_by(|a, b| a[0] < b[0]) {
        return Err("functions.txt must be sorted by name, with no name twice".into());
    }

    let [mut names, mut entries, mut constants, mut stubs, mut dispatch] = [const { String::new() }; 5];
    for (index, row) in rows.iter().enumerate() {
        let [name, lane, stack, rest @ ..] = &row[..] else {
            return Err(format!("too few columns: {row:?}").into());
        };
        let (hook, since) = (rest.first(), rest.get(1).unwrap_or(&"0"));
        let peeks = *lane == "peek";
        let lane = match *lane {
            "work" => "Some(Lane::Work)",
            "launch" => "Some(Lane::Launch)",
            "light" => "Some(Lane::Light)",
            "query" | "peek" => "Some(Lane::Query)",
            "own" if hook.is_some() => "None",
            _ => return Err(format!("{name} has the lane {lane}").into()),
        };
        writeln!(entries, "Row {{ name: {}, lane: {lane}, stack: {stack}, since: {since} }},", names.len())?;
        writeln!(constants, "pub const {name}: Function = Function({index});")?;
        write!(names, "{name}\0")?;
        if let Some(hook) = hook {
            writeln!(stubs, "hooked!({name}, {index});")?;
            writeln!(dispatch, "{index} => Hook::run({hook}, call),")?;
        } else if peeks {
            writeln!(stubs, "peeking!({name}, {index});")?;
        } else {
            let page =
                if HOT.contains(name) { "#[unsafe(link_section = \".text.gpuslice_hot\")]" } else { "" };
            writeln!(
                stubs,
                "gated!(#[cfg_attr(not(test), unsafe(no_mangle))] {page} {name}, {index}, {lane}, {stack});"
            )?;
        }
    }
    let (known, all) = (rows.len(), rows.len() + SPARES);
    for index in known..all {
        writeln!(stubs, "gated!(spare_{index}, {index}, Some(Lane::Work), SPARE_STACK_WORDS);")?;
    }
    writeln!(
        stubs,
        "addresses!({});",
        (0..all).map(|index| index.to_string()).collect::<Vec<_>>().join(" ")
    )?;

    let spares: String = (known..all).map(|index| format!("spare_{index}, ")).collect();
    // Nothing else refers to a spare but the table of addresses, which the compiler cannot see into.
    writeln!(
        stubs,
        "#[cfg_attr(not(test), used)] static SPARES: [unsafe extern \"C\" fn(); {SPARES}] = [{spares}];"
    )?;

    let out = env::var("OUT_DIR")?;
    let write = |file: &str, text: String| fs::write(Path::new(&out).join(file), text);
    write(
        "table.rs",
        format!(
            "pub const KNOWN: usize = {known};\npub const ALL: usize = {all};\nconst NAMES: &[u8] = b{names:?};\n\
             static ROWS: [Row; KNOWN] = [\n{entries}];\n\
             #[allow(dead_code, non_upper_case_globals)]\nimpl Function {{\n{constants}}}\n"
        ),
    )?;
    write("stubs.rs", stubs)?;
    write("dispatch.rs", format!("match call.function().index() {{\n{dispatch}_ => call.forward(),\n}}\n"))?;
    Ok(())
}
