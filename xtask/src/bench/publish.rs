//! Turns the benchmarks' JSON into the results in docs/performance.md and the chart beside it.

use std::fmt::Write;

use anyhow::{Context, Result};
use serde_json::{Deserializer, Value};
use xshell::{Shell, cmd};

use crate::cargo::ROOT;

const PAGE: &str = "docs/performance.md";
const CHART: &str = "docs/performance.svg";
const RESULTS: &str = "## Results\n\n";

/// Each table's title, and how the names of its cases start. The first has all other cases.
const TABLES: &[(&str, &str)] = &[
    ("Posting and polling", ""),
    ("Registration cache", "cache."),
    ("Ethernet", "eth."),
    ("Other shapes", "wide."),
    ("Control path", "control."),
    ("Control path under Linux", "guest."),
];
/// The tables whose rows are in the chart.
const CHARTED: usize = 3;

struct Row(Value);

impl Row {
    fn text(&self, key: &str) -> &str {
        self.0[key].as_str().unwrap_or_default()
    }

    fn number(&self, key: &str) -> f64 {
        self.0[key].as_f64().unwrap_or(f64::NAN)
    }

    fn table(&self) -> usize {
        TABLES.iter().rposition(|(_, start)| self.text("case").starts_with(start)).unwrap_or(0)
    }

    fn misses(&self) -> bool {
        self.number("ratio") < self.number("target")
    }

    fn time(&self, side: &str) -> String {
        let [median, spread] = ["ns", "spread_ns"].map(|key| self.number(&format!("{side}_{key}")));
        let decimals = if median < 100.0 { 2 } else { 0 };
        if median.is_nan() {
            String::new()
        } else {
            format!("{median:.decimals$} ± {spread:.decimals$}")
        }
    }
}

/// `lines` has one JSON object for each case.
pub(super) fn write(lines: &[u8]) -> Result<()> {
    let rows = Deserializer::from_slice(lines).into_iter().map(|row| row.map(Row));
    let rows = rows.collect::<Result<Vec<_>, _>>()?;
    let sh = Shell::new()?;
    sh.change_dir(ROOT);

    let page = sh.read_file(PAGE)?;
    let (before, rest) = page.split_once(RESULTS).context("the page has no results")?;
    let after = &rest[rest.find("\n## ").context("nothing follows the results")?..];
    sh.write_file(PAGE, [before, RESULTS, &conditions(&sh)?, &tables(&rows)?, after].concat())?;
    sh.write_file(CHART, chart(rows.iter().filter(|row| row.table() < CHARTED).collect())?)?;
    println!("wrote {PAGE} and {CHART}");
    Ok(())
}

fn conditions(sh: &Shell) -> Result<String> {
    let cpus = sh.read_file("/proc/cpuinfo")?;
    let cpu = cpus.lines().find_map(|line| line.strip_prefix("model name\t: ")).unwrap_or("?");
    let rustc = cmd!(sh, "rustc --version").read()?;
    let rustc = rustc.split(" (").next().unwrap_or_default();
    let format = "${source:Upstream-Version}";
    let rdma_core = cmd!(sh, "dpkg-query --show --showformat {format} ibverbs-providers").read()?;
    Ok(format!(
        "`cargo xtask bench --publish` wrote this section, on {cpu} with {rustc} and\n\
         rdma-core {rdma_core}. Times are nanoseconds for each operation. The ratio is the peer's time over the\n\
         safe API's, in bold where it misses its target.\n\n\
         ![The ratios](performance.svg)\n"
    ))
}

fn tables(rows: &[Row]) -> Result<String> {
    let mut text = String::new();
    for (table, (title, _)) in TABLES.iter().enumerate() {
        let rows: Vec<_> = rows.iter().filter(|row| row.table() == table).collect();
        if rows.is_empty() {
            continue;
        }
        writeln!(text, "\n### {title}\n")?;
        writeln!(text, "| Case | Safe API | Raw layer | Peer | Ratio | Target | The peer is |")?;
        writeln!(text, "|---|--:|--:|--:|--:|--:|---|")?;
        for row in &rows {
            let [ours, raw, peer] = ["ours", "raw", "peer"].map(|side| row.time(side));
            let [case, name, note] = ["case", "peer", "note"].map(|key| row.text(key));
            let [ratio, target] = ["ratio", "target"].map(|key| row.number(key));
            let bold = if row.misses() { "**" } else { "" };
            let note = if note.is_empty() { String::new() } else { format!(" ({note})") };
            writeln!(
                text,
                "| `{case}` | {ours} | {raw} | {peer} | {bold}{ratio:.2}{bold} | {target:.2} | {name}{note} |"
            )?;
        }
        if table == 0 {
            let sum: f64 = rows.iter().map(|row| row.number("ratio").ln()).sum();
            writeln!(
                text,
                "\nThe geometric mean of these ratios is {:.2}.",
                (sum / rows.len() as f64).exp()
            )?;
        }
    }
    Ok(text)
}

/// A bar for each row, with a tick at its target.
fn chart(rows: Vec<&Row>) -> Result<String> {
    const WIDTH: f64 = 720.0;
    const LEFT: f64 = 140.0;
    const TOP: f64 = 56.0;
    const PITCH: f64 = 22.0;
    const LONGEST_BAR: f64 = 380.0;

    let reach = |row: &Row| row.number("ratio").max(row.number("target"));
    let unit = LONGEST_BAR / rows.iter().map(|row| reach(row)).fold(1.0, f64::max);
    let height = TOP + PITCH * rows.len() as f64 + 12.0;
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="22" font-weight="bold">Times faster than the peer: the safe API's CPU cost, with doorbells in plain memory</text>
<text x="12" y="40" fill="dimgray">A tick marks the target. The dashed line is the peer.</text>
"#
    );
    for (nth, row) in rows.iter().enumerate() {
        let (y, ratio) = (TOP + PITCH * nth as f64, row.number("ratio"));
        let (baseline, colour) = (y + 12.0, if row.misses() { "darkorange" } else { "steelblue" });
        let [case, peer] = ["case", "peer"].map(|key| row.text(key));
        let [length, tick, end] =
            [ratio, row.number("target"), reach(row)].map(|ratio| (ratio * unit).round());
        writeln!(
            svg,
            r#"<text x="{}" y="{baseline}" text-anchor="end">{case}</text>"#,
            LEFT - 8.0
        )?;
        writeln!(
            svg,
            r#"<rect x="{LEFT}" y="{y}" width="{length}" height="16" fill="{colour}"/>"#
        )?;
        writeln!(
            svg,
            r#"<path d="M{} {}v20" stroke="black" stroke-width="2"/>"#,
            LEFT + tick,
            y - 2.0
        )?;
        writeln!(
            svg,
            r#"<text x="{}" y="{baseline}">{ratio:.1}× {peer}</text>"#,
            LEFT + end + 8.0
        )?;
    }
    let (x, top) = ((LEFT + unit).round(), TOP - 4.0);
    writeln!(
        svg,
        r#"<path d="M{x} {top}V{}" stroke="black" stroke-dasharray="3"/>"#,
        height - 12.0
    )?;
    Ok(svg + "</svg>\n")
}
