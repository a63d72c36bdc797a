//! Progress bars for the tables that are being copied. They are drawn only on a terminal.

use std::collections::BTreeMap;

use indicatif::{HumanCount, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use mightyetl::CopyProgress;

use super::console::time;

const MOST_TABLES: usize = 10;

pub struct Bars {
    screen: MultiProgress,
    shown: Vec<ProgressBar>,
}

impl Bars {
    pub fn new(screen: MultiProgress) -> Self {
        Self { screen, shown: Vec::new() }
    }

    pub fn show(&mut self, copies: &BTreeMap<String, CopyProgress>) {
        let lines = lines(copies);
        self.shown.resize_with(lines.len(), || {
            let style = ProgressStyle::with_template("{prefix:24!} {bar:10} {wide_msg}").expect("it is well formed");
            self.screen.add(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
        });
        for (bar, (name, copy)) in self.shown.iter().zip(lines) {
            bar.set_prefix(name);
            bar.update(|state| {
                state.set_len(copy.total_rows.max(copy.rows).max(1));
                state.set_pos(copy.rows);
            });
            bar.set_message(describe(&copy));
        }
    }
}

/// A total if there are several tables, and then those that are under way. Nothing once all are done.
pub fn lines(copies: &BTreeMap<String, CopyProgress>) -> Vec<(String, CopyProgress)> {
    let left = copies.values().filter(|copy| !copy.done).count();
    let under_way = copies.iter().filter(|(_, copy)| !copy.done && (copy.rows > 0 || left <= MOST_TABLES));
    let mut lines: Vec<_> = under_way.take(MOST_TABLES).map(|(name, copy)| (name.clone(), copy.clone())).collect();
    if left > 0 && copies.len() > 1 {
        let mut total = CopyProgress::default();
        for copy in copies.values() {
            total.rows += copy.rows;
            total.total_rows += copy.total_rows.max(copy.rows);
            total.rows_per_second += if copy.done { 0.0 } else { copy.rows_per_second };
        }
        total.seconds_left =
            Some((total.total_rows - total.rows) as f64 / total.rows_per_second).filter(|s| s.is_finite());
        lines.insert(0, (format!("{} of {} tables done", copies.len() - left, copies.len()), total));
    }
    lines
}

pub fn describe(copy: &CopyProgress) -> String {
    let (rows, total) = (HumanCount(copy.rows), HumanCount(copy.total_rows.max(copy.rows)));
    let mut text = format!("{rows} of ~{total} rows");
    if copy.rows_per_second > 0.0 {
        text += &format!(", {}/s", HumanCount(copy.rows_per_second as u64));
    }
    if let Some(seconds) = copy.seconds_left {
        text += &format!(", {} left", time(seconds));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_many_tables_only_those_under_way_are_shown_with_a_total() {
        let copies = (0..500).map(|index| {
            let mut copy = CopyProgress::default();
            (copy.total_rows, copy.done) = (100, index < 100);
            (copy.rows, copy.rows_per_second) = match index {
                ..100 => (100, 999.0),
                100 | 101 => (50, 200.0),
                _ => (0, 0.0),
            };
            (format!("t{index}"), copy)
        });
        let lines = lines(&copies.collect());
        assert!(lines.iter().map(|(name, _)| name).eq(["100 of 500 tables done", "t100", "t101"]));
        assert_eq!(describe(&lines[0].1), "10,100 of ~50,000 rows, 400/s, 1m 39s left");
    }
}
