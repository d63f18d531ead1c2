//! A bar for the limit on each card. Its parts differ in shade as well as in colour.

use gpuslice_api::Bytes;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use crate::status::{CardReport, Report, explain};

const CONTEXTS: (&str, Color) = ("▓", Color::Magenta);
const DATA: (&str, Color) = ("█", Color::Cyan);
const FREE: (&str, Color) = ("░", Color::DarkGray);
/// Figures give way to keep a bar this long.
const SHORTEST: usize = 10;
/// The narrowest terminal on which a bar has a label.
const LABELLED: u16 = 16;

pub fn lines(report: &Report, width: u16) -> Vec<Line<'static>> {
    if report.cards.is_empty() {
        return vec![explain::NO_CARDS.into()];
    }
    // Every card's figures take the same room, so that the bars line up.
    let most = report.cards.iter().flat_map(|card| [card.limit, card.peak, card.used]).max();
    let digits = most.unwrap_or_default().to_string().len();
    let label_digits = (report.cards.len() - 1).to_string().len();
    let line = |(index, card): (usize, &CardReport)| {
        let label = if width < LABELLED { String::new() } else { format!("card {index:<label_digits$} ") };
        let held = format!(" {:>digits$} of {:>digits$}", card.used, card.limit);
        let choices = [format!("{held}, peak {:>digits$}", card.peak), held, percent(card)];
        let room = |figures: &str| usize::from(width).saturating_sub(label.len() + figures.len());
        let figures = choices.iter().find(|figures| room(figures) >= SHORTEST).unwrap_or(&choices[2]);
        let cells = cells(card, room(figures));
        let parts = [CONTEXTS, DATA, FREE].into_iter().zip(cells);
        let bar = parts.map(|((shade, colour), count)| shade.repeat(count).fg(colour));
        let figures =
            if card.used > card.limit { figures.clone().red().bold() } else { figures.clone().into() };
        [label.clone().bold()].into_iter().chain(bar).chain([figures]).collect()
    };
    report.cards.iter().enumerate().map(line).collect()
}

pub fn legend() -> Vec<Span<'static>> {
    let parts = [(CONTEXTS, " contexts  "), (DATA, " data  "), (FREE, " free")];
    parts.into_iter().flat_map(|((shade, colour), name)| [shade.fg(colour), name.dim()]).collect()
}

fn percent(card: &CardReport) -> String {
    format!(" {:>3}%", share(card.used, card.limit, 100))
}

/// Rounded up, so that any charge shows.
fn share(part: Bytes, whole: Bytes, scale: usize) -> usize {
    usize::try_from(part.times(scale as u64).units(whole)).unwrap_or(scale)
}

/// How many of a bar's cells go to contexts, to data and to free room.
fn cells(card: &CardReport, length: usize) -> [usize; 3] {
    let used = share(card.used, card.limit, length).min(length);
    let contexts = share(card.context, card.limit, length).min(used);
    [contexts, used - contexts, length - used]
}

#[cfg(test)]
mod tests {
    use gpuslice_api::{Bounds, CardUuid};
    use gpuslice_ledger::Usage;

    use super::*;

    fn bar(budget: u64, used: u64, context: u64) -> [usize; 3] {
        let [budget, used, context] = [budget, used, context].map(Bytes::mib);
        let usage = Usage { used, context, ..Usage::default() };
        cells(&CardReport::of(CardUuid([0; 16]), Bounds { limit: budget, ..Bounds::default() }, usage), 40)
    }

    #[test]
    fn the_parts_are_in_proportion_and_always_fill_the_bar() {
        assert_eq!(bar(4096, 0, 0), [0, 0, 40]);
        assert_eq!(bar(4096, 3072, 1024), [10, 20, 10]);
        assert_eq!(bar(81920, 2, 0), [0, 1, 39]);
        assert_eq!(bar(4096, 9000, 1024), [10, 30, 0]);
        assert_eq!(bar(0, u64::MAX, u64::MAX), [40, 0, 0]);
    }
}
