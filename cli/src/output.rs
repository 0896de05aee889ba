//! Human-readable and machine-readable output. Colours are written only to a terminal.

use anstyle::{AnsiColor, Style};
use clap::ValueEnum;
use serde::Serialize;
use std::io::{ErrorKind, Write};

pub const PLAIN: Style = Style::new();
pub const HEADING: Style = Style::new().bold();
pub const SUCCESS: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const FAILURE: Style = AnsiColor::Red.on_default();

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

impl Format {
    pub fn print(self, content: &impl Serialize) -> anyhow::Result<()> {
        let text = match self {
            Self::Json => serde_json::to_string_pretty(content)? + "\n",
            Self::Yaml => crate::format_yaml(&serde_json::to_value(content)?)?,
        };
        print(&text)
    }
}

/// Writes `text` to standard output. A broken pipe, as caused by `head`, is not an error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match anstream::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// A buffer of styled lines. Control characters are escaped, since members and other users control much of the text.
#[derive(Default)]
pub struct StyledOutput(String);

pub type Row = Vec<(Style, String)>;

impl StyledOutput {
    fn write_styled(&mut self, style: Style, text: &str) {
        self.0 += &style.to_string();
        for character in text.chars() {
            if character.is_control() {
                self.0.extend(character.escape_default());
            } else {
                self.0.push(character);
            }
        }
        self.0 += &format!("{style:#}");
    }

    pub fn write_line(&mut self, style: Style, text: impl AsRef<str>) {
        self.write_styled(style, text.as_ref());
        self.0.push('\n');
    }

    pub fn write_diff(&mut self, diff: &str) {
        for line in diff.lines() {
            let style = match line.chars().next() {
                Some('+') => SUCCESS,
                Some('-') => FAILURE,
                _ => PLAIN,
            };
            self.write_line(style, format!("    {line}"));
        }
    }

    /// Writes a blank line, unless the buffer is empty.
    pub fn write_separator(&mut self) {
        if !self.0.is_empty() {
            self.0.push('\n');
        }
    }

    /// Writes `header` and `rows` in aligned columns. Writes nothing if `rows` is empty.
    pub fn write_table(&mut self, header: &[&str], rows: Vec<Row>) {
        if rows.is_empty() {
            return;
        }
        let rows: Vec<Row> =
            [header.iter().map(|name| (HEADING, (*name).into())).collect()].into_iter().chain(rows).collect();
        let get_column_width = |column| {
            rows.iter()
                .filter_map(|row: &Row| row.get(column))
                .map(|(_, text): &(Style, String)| text.chars().count())
                .max()
        };
        let widths: Vec<usize> = (0..header.len()).filter_map(get_column_width).collect();
        self.write_separator();
        for row in &rows {
            let mut padding = 0;
            for ((style, text), width) in row.iter().zip(&widths) {
                if !text.is_empty() {
                    self.0.extend(std::iter::repeat_n(' ', std::mem::take(&mut padding)));
                    self.write_styled(*style, text);
                }
                padding += width + 3 - text.chars().count();
            }
            self.0.push('\n');
        }
    }

    pub fn print(&self) -> anyhow::Result<()> {
        print(&self.0)
    }
}

pub fn plain_cell(text: impl ToString) -> (Style, String) {
    (PLAIN, text.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn write_table_aligns_columns_and_escapes_control_characters() {
        let mut output = StyledOutput::default();
        output.write_table(
            &["A", "B"],
            vec![vec![(FAILURE, "größer".into()), plain_cell("x\u{1b}[2J\n")], vec![plain_cell("b"), plain_cell("")]],
        );
        assert_eq!(anstream::adapter::strip_str(&output.0).to_string(), "A        B\ngrößer   x\\u{1b}[2J\\n\nb\n");
    }
}
