//! `gpuslice top`: the report of `status`, drawn again and again.
//!
//! `screen` owns the terminal and `history` remembers what changed. `view` lays out the other modules' parts.

mod bars;
mod columns;
mod history;
mod models;
mod processes;
mod screen;
mod view;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;

use self::screen::{Input, Screen};
use self::view::View;
use crate::status::{self, Report};

const REFRESH: Duration = Duration::from_millis(500);

pub fn watch() -> Result<ExitCode> {
    if !Screen::is_available() {
        let shown = status::show(false)?;
        let _ = writeln!(
            io::stderr(),
            "gpuslice: top needs a terminal (`kubectl exec -it`, `ssh -t`), so it printed the status once"
        );
        return Ok(shown);
    }
    let mut pod = crate::runs::find()?;
    let mut screen = Screen::take()?;
    let mut view = View::new(Report::of(&pod));
    let mut read = Instant::now();
    while pod.folder.root().exists() {
        if read.elapsed() >= REFRESH {
            pod.follow_grant();
            view.update(Report::of(&pod), read.elapsed());
            read = Instant::now();
        }
        screen.draw(|frame| view.draw(frame))?;
        for input in screen.wait(REFRESH.saturating_sub(read.elapsed()))? {
            match input {
                Input::Quit => return Ok(ExitCode::SUCCESS),
                Input::Lines(count) => view.scroll(count),
                Input::Pages(count) => view.scroll(count.saturating_mul(view.page())),
            }
        }
    }
    drop(screen);
    writeln!(io::stdout(), "the run has ended")?;
    Ok(ExitCode::SUCCESS)
}
