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
    /// The `unsafe` layer beneath it.
    pub(crate) raw: Cost,
    pub(crate) peer: Cost,
    pub(crate) peer_name: &'static str,
    /// How many times faster than the peer the safe API aims to be.
    pub(crate) target: f64,
}

impl Row {
    fn ratio(&self) -> f64 {
        self.peer.median / self.ours.median
    }

    pub(crate) fn text(&self) -> String {
        let Self { case, peer_name, target, .. } = self;
        let [ours, raw, peer] = [self.ours, self.raw, self.peer]
            .map(|Cost { median, spread }| format!("{median:7.2} ±{spread:5.2}"));
        format!("{case:<17}{ours}{raw}{peer}{:8.2}{target:8.1}  {peer_name}", self.ratio())
    }

    pub(crate) fn json(&self) -> String {
        let rounded = |value: f64| (value * 1000.0).round() / 1000.0;
        let row = json!({
            "case": self.case,
            "ours_ns": rounded(self.ours.median),
            "ours_spread_ns": rounded(self.ours.spread),
            "raw_ns": rounded(self.raw.median),
            "raw_spread_ns": rounded(self.raw.spread),
            "peer": self.peer_name,
            "peer_ns": rounded(self.peer.median),
            "peer_spread_ns": rounded(self.peer.spread),
            "ratio": rounded(self.ratio()),
            "target": self.target,
        });
        row.to_string()
    }
}
