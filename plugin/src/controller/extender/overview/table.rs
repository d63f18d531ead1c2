//! The overview, for people.

use gpuslice_api::Bytes;

use super::Overview;

/// Enough of a UUID to tell a cluster's cards apart.
const SHORT_UUID: usize = "GPU-01234567".len();

pub fn of(overview: &Overview) -> String {
    let size = |bytes: Bytes| format!("{}Mi", bytes.get() >> 20);
    let known = |bytes: Option<Bytes>| bytes.map_or_else(|| "?".into(), size);
    let mut rows = vec![
        ["NODE", "CARD", "MODEL", "OFFERED", "PROMISED", "LIMIT", "USED", "LENT", "BORROWED", "FREE", "NOTE"]
            .map(String::from),
    ];
    for card in &overview.cards {
        let (uuid, note) =
            (card.uuid.to_string()[..SHORT_UUID].into(), card.note.clone().unwrap_or_default());
        rows.push([
            card.node.clone(),
            uuid,
            card.model.clone(),
            size(card.offered),
            size(card.promised),
            size(card.limits),
            known(card.used),
            known(card.lent),
            known(card.borrowed),
            size(card.free),
            note,
        ]);
        for share in &card.pods {
            let cells = [
                "",
                &format!("  {}", share.pod),
                "",
                "",
                &size(share.promised),
                &size(share.limit),
                &known(share.used),
                "",
                "",
                "",
                "",
            ];
            rows.push(cells.map(String::from));
        }
    }
    let mut text = if overview.cards.is_empty() { "No node offers a card.\n".into() } else { align(&rows) };
    if !overview.pending.is_empty() {
        let mut rows = vec![["PENDING", "REASON"].map(String::from)];
        rows.extend(overview.pending.iter().map(|pod| [pod.pod.clone(), pod.reason.clone()]));
        text += &format!("\n{}", align(&rows));
    }
    text
}

fn align<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}
