//! Starting a run's sidecar out of the command's sight, and again if it dies, as the kubelet would.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use gpuslice_api::Folder;
use gpuslice_api::names::FOLDER_VARIABLE;

use crate::child;
use crate::pod::Pod;

const READY: &str = "ready";
/// How much of what a sidecar prints is kept, to say why it did not start.
const FIRST_WORDS: u64 = 64 << 10;
const RESTART_AFTER: Duration = Duration::from_millis(100);
/// A sidecar that exits with an error, as when its port was taken meanwhile, is tried less often.
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// This very build, even if its file has been replaced since.
fn own_program() -> Command {
    let mut command = Command::new(
        std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into()),
    );
    command.arg0("gpuslice").stdin(Stdio::null());
    command
}

/// Returns once the sidecar is serving `folder`.
pub fn start(folder: &Folder, flags: &[String]) -> Result<()> {
    let mut keeper = own_program();
    keeper
        .args(["keep", "--detach", "--"])
        .args(flags)
        .env(FOLDER_VARIABLE, folder.root())
        .env_remove("LD_PRELOAD")
        .current_dir("/");
    let (answer, complaint) = child::output(&mut keeper).context("cannot start the sidecar")?;
    ensure!(answer == READY, "the sidecar did not start: {}", complaint.replace("gpuslice: ", ""));
    Ok(())
}

/// `gpuslice keep`. With `detach` it starts itself and exits, so that the command has no child that it did
/// not start.
pub fn keep(detach: bool, flags: &[String]) -> Result<ExitCode> {
    if detach {
        // A descriptor of the command's, such as a pipe or a lock, must not stay open here.
        let open: Vec<i32> = fs::read_dir("/proc/self/fd")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .collect();
        for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
            let _ = nix::unistd::close(descriptor);
        }
        nix::unistd::setsid()?;
        own_program().args(["keep", "--"]).args(flags).spawn()?;
        return Ok(ExitCode::SUCCESS);
    }
    let pod = crate::runs::find()?;
    let sidecar =
        |errors: Stdio| own_program().arg("sidecar").args(flags).stdout(Stdio::null()).stderr(errors).spawn();
    let mut child = sidecar(Stdio::piped())?;
    await_ready(&pod, &mut child)?;
    io::stdout().write_all(READY.as_bytes()).and_then(|()| io::stdout().flush())?;
    let nowhere = File::options().write(true).open("/dev/null")?;
    nix::unistd::dup2_stdout(&nowhere).and_then(|()| nix::unistd::dup2_stderr(&nowhere))?;
    loop {
        // With SIGCHLD ignored this still waits, but has no status to give.
        let failed = child.wait().is_ok_and(|status| status.code().is_some_and(|code| code != 0));
        if !pod.folder.grant_file().exists() {
            return Ok(ExitCode::SUCCESS);
        }
        sleep(if failed { RETRY_AFTER } else { RESTART_AFTER });
        child = sidecar(Stdio::null())?;
    }
}

fn await_ready(pod: &Pod, sidecar: &mut Child) -> Result<()> {
    // The pipe is read for as long as the sidecar lives, or a talkative one would block.
    let mut errors = sidecar.stderr.take().context("no pipe")?;
    let first_words = std::thread::Builder::new().spawn(move || {
        let mut words = Vec::new();
        let _ = errors.by_ref().take(FIRST_WORDS).read_to_end(&mut words);
        let _ = io::copy(&mut errors, &mut io::sink());
        String::from_utf8_lossy(&words).into_owned()
    })?;
    while !pod.ledger.sidecar_is_up() {
        if !matches!(sidecar.try_wait(), Ok(None)) {
            let complaint = first_words.join().unwrap_or_default();
            bail!(if complaint.is_empty() { "it ended without a word".into() } else { complaint });
        }
        sleep(Duration::from_micros(500));
    }
    Ok(())
}
