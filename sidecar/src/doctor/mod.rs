//! `gpuslice doctor`: tries each thing that gpuslice relies on, and says how to mend what does not work.
//!
//! A check says what it found and goes on. One that the later checks depend on returns an error instead.

mod driver;
mod engine;
mod findings;
mod host;
mod ladder;
mod pod;
mod program;
mod trial;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use gpuslice_api::{Bytes, Folder, Settings};
use gpuslice_engine::DEFAULT_PYTHON;

use self::findings::Findings;
use crate::pod::{Pod, own_folder};
use crate::run;
use crate::shim::Environment;

/// Room for one context, even where it is charged by estimate.
const TRIAL_BUDGET: Bytes = Bytes::mib(1024);

pub fn examine(programs: &[PathBuf]) -> Result<ExitCode> {
    let mut findings = Findings::default();
    let folder = own_folder();
    let checked = match &folder {
        Some(folder) => inside(&mut findings, folder),
        None => outside(&mut findings),
    };
    findings.fail_on(checked);
    program::examine(&mut findings, programs, folder.as_ref().is_some_and(pod::is_kubernetes));
    findings.conclude()
}

/// In a pod or a run.
fn inside(findings: &mut Findings, folder: &Folder) -> Result<()> {
    let (pod, environment) = (pod::examine(findings, folder)?, Environment::inherited());
    pod::examine_shim(findings, folder, &environment)?;
    host::examine(findings, &environment, pod.bounds().iter().map(|bounds| bounds.limit).sum());
    engine::examine_running(findings, &pod, &environment);
    if pod.grant.cards().is_empty() {
        return Ok(());
    }
    let nvml = driver::start(findings)?;
    driver::examine_granted(findings, &nvml, &pod)?;
    ladder::examine(findings, &pod, &environment)
}

/// On a machine, where it makes a run of its own.
fn outside(findings: &mut Findings) -> Result<()> {
    if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        findings.note(
            "this container has no grant; to give it one, annotate its pod with gpuslice.io/memory, and if \
             gpuslice.io/containers is set, list it there",
        );
    }
    let chosen = driver::start(findings).and_then(|nvml| driver::examine_all(findings, &nvml));
    let (settings, named) = match findings.fail_on(chosen) {
        Some(named) => (Settings { memory: TRIAL_BUDGET, cards: 1, ..Settings::default() }, named),
        None => (Settings::default(), None),
    };
    let prepared = run::prepare(&settings, named.as_slice()).context("`gpuslice run` cannot start")?;
    let scope =
        if settings.cards == 0 { ", so `gpuslice run --cards 0` works: heap trimming alone" } else { "" };
    findings.ok(format!("the shim loads{scope}"));
    host::examine(findings, &prepared.environment, Bytes::ZERO);
    engine::examine_python(findings, &prepared.environment, Path::new(DEFAULT_PYTHON), false);
    if settings.cards == 0 {
        return Ok(());
    }
    ladder::examine(findings, &Pod::open(prepared.folder.clone())?, &prepared.environment)
}
