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
use ratatui::widgets::Paragraph;

use self::screen::{Input, Screen};
use self::view::View;
use crate::runs;
use crate::status::{self, Report, loans};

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
    if runs::are_several() {
        return watch_all_runs();
    }
    let mut pod = runs::find()?;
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

fn watch_all_runs() -> Result<ExitCode> {
    let (mut screen, mut first) = (Screen::take()?, 0usize);
    loop {
        let lines = loans::overview();
        first = first.min(lines.len() - 1);
        screen.draw(|frame| frame.render_widget(Paragraph::new(lines[first..].join("\n")), frame.area()))?;
        for input in screen.wait(REFRESH)? {
            match input {
                Input::Quit => return Ok(ExitCode::SUCCESS),
                Input::Lines(count) | Input::Pages(count) => first = first.saturating_add_signed(count),
            }
        }
    }
}
