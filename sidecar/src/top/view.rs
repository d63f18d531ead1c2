//! What goes where on the screen, and what gives way on a small one.

use std::time::Duration;

use gpuslice_api::Bytes;
use gpuslice_ledger::Step;
use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Widget, Wrap};

use super::history::History;
use super::models::{self, Rates};
use super::{bars, processes};
use crate::status::{Report, explain, loans};

/// The other sections leave the table its titles and this many processes.
const FEWEST_PROCESSES: usize = 5;
/// What the sections below it get before the table has all that it needs, each with its gap and title.
const SECTION: usize = 7;

pub struct View {
    report: Report,
    history: History,
    rates: Rates,
    /// Its time on the card, and held, since the last report.
    compute: Option<String>,
    /// The first process that is shown, and how many are.
    first: usize,
    page: usize,
}

/// The rows of the screen that are still free.
struct Rows(Rect);

impl Rows {
    fn left(&self) -> usize {
        self.0.height.into()
    }

    fn take(&mut self, count: usize) -> Rect {
        let height = u16::try_from(count).unwrap_or(u16::MAX).min(self.0.height);
        let taken = Rect { height, ..self.0 };
        (self.0.y, self.0.height) = (self.0.y + height, self.0.height - height);
        taken
    }

    /// A gap, a title and `body`, if there is room for some of it.
    fn section(&mut self, frame: &mut Frame, count: usize, title: &'static str, body: impl Widget) {
        if count > 2 {
            self.take(1);
            frame.render_widget(title.bold(), self.take(1));
            frame.render_widget(body, self.take(count - 2));
        }
    }
}

impl View {
    pub fn new(report: Report) -> Self {
        Self {
            report,
            history: History::default(),
            rates: Rates::default(),
            compute: None,
            first: 0,
            page: 0,
        }
    }

    pub fn update(&mut self, report: Report, elapsed: Duration) {
        self.rates = Rates::between(&self.report, &report, elapsed);
        self.compute = report.compute.since(&self.report.compute, elapsed);
        self.history.compare(&self.report, &report);
        self.report = report;
    }

    pub fn page(&self) -> isize {
        isize::try_from(self.page).unwrap_or(1).max(1)
    }

    pub fn scroll(&mut self, lines: isize) {
        self.first = self.first.saturating_add_signed(lines).min(self.last_page());
    }

    fn last_page(&self) -> usize {
        self.report.processes.len().saturating_sub(self.page)
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let (width, count) = (frame.area().width, self.report.processes.len());
        let mut rows = Rows(frame.area());
        let bars = bars::lines(&self.report, width);
        let roomy = rows.left() > bars.len() + FEWEST_PROCESSES + 3;
        let top = rows.take(usize::from(roomy || !self.report.sidecar_is_up()));
        frame.render_widget(self.headline(width), top);
        // On a low screen the bars leave the processes half of it.
        let bar_rows = rows.take(bars.len().min(rows.left().div_ceil(2)));
        frame.render_widget(Paragraph::new(bars), bar_rows);
        let legend = rows.take(if roomy { 2 } else { 0 });

        let notes: Vec<Line> = processes::notes(&self.report).chain(models::notes(&self.report)).collect();
        let recent = self.history.lines(width);
        let note_rows = notes.iter().map(|note| wrapped(note, width)).sum();
        let sentences = self.report.cards.iter().filter_map(loans::sentence);
        let shared: Vec<Line> = sentences.chain(loans::table(&self.report.runs)).map(Line::from).collect();
        let wants = [models::of(&self.report).len(), shared.len(), note_rows, recent.len().max(1)]
            .map(|lines| if lines == 0 { 0 } else { lines + 2 });
        let (table, [for_models, for_shared, for_notes, for_recent]) =
            divide(rows.left(), 1 + count.max(1), wants);

        self.page = table.saturating_sub(1);
        self.first = self.first.min(self.last_page());
        let mut table = Rows(rows.take(table));
        frame.render_widget(processes::table(&self.report, self.first, width), table.0);
        if count == 0 {
            table.take(1);
            frame.render_widget("no process has started CUDA yet".dim(), table.take(1));
        }
        frame.render_widget(self.legend(width), legend);
        rows.take(for_models.min(1));
        frame.render_widget(
            models::table(&self.report, &self.rates, width),
            rows.take(for_models.saturating_sub(1)),
        );
        rows.section(frame, for_shared, "Sharing", Paragraph::new(shared));
        rows.section(frame, for_notes, "Notes", Paragraph::new(notes).wrap(Wrap { trim: true }));
        let recent = if recent.is_empty() { vec!["nothing since top began".dim().into()] } else { recent };
        rows.section(frame, for_recent, "Recent", Paragraph::new(recent));
    }

    fn headline(&self, width: u16) -> Line<'static> {
        if !self.report.sidecar_is_up() {
            return explain::SIDECAR_DOWN.red().bold().into();
        }
        let counters = &self.report.counters;
        let taken: Bytes = counters
            .reclaims
            .iter()
            .filter(|(step, _)| **step != Step::Trim.name())
            .map(|(_, step)| step.bytes)
            .sum();
        let suffered = Span::from(format!("suffered {}", counters.refusals));
        let parts = [
            vec!["gpuslice".bold()],
            vec![
                format!("out-of-memory avoided {}, ", counters.waits_granted).into(),
                if counters.refusals > 0 { suffered.red() } else { suffered },
            ],
            self.compute.iter().cloned().map(Span::from).collect(),
            vec![format!("taken back {taken}").into()],
            vec![format!("reclaim is {}", self.report.reclaim).into()],
        ];
        fitted(parts, width)
    }

    fn legend(&self, width: u16) -> Line<'static> {
        let count = self.report.processes.len();
        let shown = format!("{} to {} of {count}: ↑ ↓ scroll", self.first + 1, self.first + self.page);
        let position = if count > self.page { vec![shown.yellow()] } else { Vec::new() };
        let shades = if self.report.cards.is_empty() { Vec::new() } else { bars::legend() };
        fitted([position, shades, vec!["q quits".dim()]], width)
    }
}

/// How many rows a line may take when it is broken between words.
fn wrapped(line: &Line, width: u16) -> usize {
    const LONG_WORD: usize = 12;
    let width = usize::from(width);
    if line.width() <= width { 1 } else { line.width().div_ceil(width.saturating_sub(LONG_WORD).max(1)) }
}

/// Those of the parts that fit whole, in their order.
fn fitted(parts: impl IntoIterator<Item = Vec<Span<'static>>>, width: u16) -> Line<'static> {
    let mut line = Line::default();
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        let gap = Span::from(if line.spans.is_empty() { "" } else { "   " });
        if line.width() + gap.width() + part.iter().map(Span::width).sum::<usize>() <= width.into() {
            line.spans.extend([gap].into_iter().chain(part));
        }
    }
    line
}

/// Shares `left` rows: a few processes, a part of each section, the other processes, then the sections' rest.
fn divide<const N: usize>(mut left: usize, table: usize, sections: [usize; N]) -> (usize, [usize; N]) {
    let mut give = |wanted: usize, least: usize| {
        let given = if left >= least { wanted.min(left) } else { 0 };
        left -= given;
        given
    };
    let few = give(table.min(1 + FEWEST_PROCESSES), 0);
    let mut given = sections.map(|wanted| give(wanted.min(SECTION), 3));
    let table = few + give(table - few, 0);
    for (given, wanted) in given.iter_mut().zip(sections) {
        *given += give(wanted - *given, 0);
    }
    (table, given)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_go_to_a_few_processes_then_the_sections_then_the_rest() {
        assert_eq!(divide(4, 41, [4, 30]), (4, [0, 0]));
        assert_eq!(divide(8, 41, [4, 30]), (8, [0, 0]));
        assert_eq!(divide(20, 41, [4, 30]), (9, [4, 7]));
        assert_eq!(divide(20, 3, [0, 30]), (3, [0, 17]));
    }
}
