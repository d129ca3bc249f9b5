//! Output for people.

use std::fmt;

use jiff::Timestamp;
use serde_json::Value;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

/// Aligned columns. Control characters are escaped, since a container chooses some of the text.
#[derive(Default)]
pub struct Table {
    indent: usize,
    least_widths: &'static [usize],
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn with_heading(cells: &[&str]) -> Self {
        let mut table = Self::default();
        table.row(cells);
        table
    }

    pub fn indented() -> Self {
        Self { indent: 2, ..Self::default() }
    }

    pub fn with_widths(least_widths: &'static [usize]) -> Self {
        Self { least_widths, ..Self::default() }
    }

    pub fn row(&mut self, cells: &[&str]) {
        self.rows.push(cells.iter().map(|cell| escaped(cell)).collect());
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| {
            let cells = self.rows.iter().filter_map(|row| Some(row.get(column)?.chars().count()));
            cells.chain(self.least_widths.get(column).copied()).max().unwrap_or(0)
        };
        let widths: Vec<usize> = (0..self.rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
        for row in &self.rows {
            let mut line = " ".repeat(self.indent);
            for (cell, width) in row.iter().zip(&widths) {
                line += cell;
                line += &" ".repeat(width + 2 - cell.chars().count());
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

/// The text on one line, with nothing in it that could steer a terminal.
pub fn escaped(text: &str) -> String {
    let escape =
        |letter: char| if letter.is_control() { letter.escape_default().collect() } else { letter.to_string() };
    text.trim_end().chars().map(escape).collect()
}

/// How long ago an RFC 3339 time was, or nothing if it is none.
pub fn age(time: &Value) -> String {
    let Some(time) = time.as_str().and_then(|time| time.parse::<Timestamp>().ok()) else { return String::new() };
    match Timestamp::now().duration_since(time).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_cannot_steer_the_terminal() {
        let mut table = Table::with_heading(&["A", "B", "C"]);
        table.row(&["long", "\x1b[2J\n!", ""]);
        assert_eq!(table.to_string(), "A     B             C\nlong  \\u{1b}[2J\\n!\n");
    }
}
