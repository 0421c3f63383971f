//! The results, for people and for programs.

use serde_json::json;

use crate::measure::Cost;

pub(crate) const HEADING: &str = "\
ns for each operation, median ± half the interquartile range; doorbells are plain memory

case                   safe API     raw layer          peer   ratio  target";

/// The outcome of one case.
pub(crate) struct Row {
    pub(crate) case: &'static str,
    /// Our safe API.
    pub(crate) ours: Cost,
    /// The `unsafe` layer beneath it, where there is one.
    pub(crate) raw: Option<Cost>,
    pub(crate) peer: Cost,
    pub(crate) peer_name: &'static str,
    /// How many times faster than the peer the safe API aims to be.
    pub(crate) target: f64,
    /// What else was measured.
    pub(crate) note: Option<String>,
}

impl Row {
    pub(crate) fn ratio(&self) -> f64 {
        self.peer.median / self.ours.median
    }

    pub(crate) fn text(&self) -> String {
        let Self { case, peer_name, target, .. } = self;
        let [ours, raw, peer] = [Some(self.ours), self.raw, Some(self.peer)].map(|cost| {
            cost.map_or(String::new(), |Cost { median, spread }| {
                let decimals = if median < 1000.0 { 2 } else { 0 };
                format!(" {median:.decimals$} ±{spread:5.decimals$}")
            })
        });
        let (ratio, note) = (self.ratio(), self.note.as_ref().map(|note| format!(" ({note})")));
        let note = note.unwrap_or_default();
        format!("{case:<17}{ours:>14}{raw:>14}{peer:>14}{ratio:8.2}{target:8.2}  {peer_name}{note}")
    }

    pub(crate) fn json(&self) -> String {
        let rounded = |value: f64| (value * 1000.0).round() / 1000.0;
        let row = json!({
            "case": self.case,
            "ours_ns": rounded(self.ours.median),
            "ours_spread_ns": rounded(self.ours.spread),
            "raw_ns": self.raw.map(|raw| rounded(raw.median)),
            "raw_spread_ns": self.raw.map(|raw| rounded(raw.spread)),
            "peer": self.peer_name,
            "peer_ns": rounded(self.peer.median),
            "peer_spread_ns": rounded(self.peer.spread),
            "ratio": rounded(self.ratio()),
            "target": rounded(self.target),
            "note": self.note,
        });
        row.to_string()
    }
}
