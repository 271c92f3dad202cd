//! All terminal output. Control characters from a model or a tool are escaped before they reach a
//! terminal.

use std::{
    borrow::Cow,
    fmt::{Display, Write as _},
    io::{self, BufWriter, IsTerminal, Stdout, Write},
};

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use futures::{Stream, StreamExt};
use serde::Serialize;

use super::logs;

/// A table is printed in chunks of this many rows, so that a listing is never fully buffered.
const TABLE_CHUNK_ROWS: usize = 1000;
/// The maximum number of characters of a value in a table or a progress line.
const EXCERPT_CHARS: usize = 120;

/// The reader of standard output has closed the pipe, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct StdoutClosed;

/// Ignores `StdoutClosed`, for a command whose exit code matters even if its output is not read.
pub fn ignore_closed_stdout(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.is::<StdoutClosed>() { Ok(()) } else { Err(error) })
}

/// An item of a listing. It serializes to its `--json` form.
pub trait Row: Serialize {
    const HEADER: &[&str];

    fn format_cells(&self) -> Vec<String>;
}

/// Standard output.
pub struct Output {
    pub is_json: bool,
    writer: BufWriter<Stdout>,
    is_terminal: bool,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        let writer = BufWriter::with_capacity(64 << 10, io::stdout());
        Self { is_json, writer, is_terminal: io::stdout().is_terminal() }
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    /// Escapes control characters on a terminal. A pipe or a file gets `text` unchanged.
    pub fn write_text(&mut self, text: &str) -> Result<()> {
        let text = if self.is_terminal { escape_control_chars(text) } else { text.into() };
        map_write_error(self.writer.write_all(text.as_bytes()))
    }

    pub fn write_line(&mut self, text: &str) -> Result<()> {
        self.write_text(text).and_then(|()| self.write_text("\n"))
    }

    pub fn write_json_line(&mut self, value: &impl Serialize) -> Result<()> {
        self.write_line(&serde_json::to_string(value)?)
    }

    /// Prints `value` under `--json`, and otherwise `text`.
    pub fn write_json_or_text(&mut self, value: &impl Serialize, text: &str) -> Result<()> {
        if self.is_json { self.write_json_line(value) } else { self.write_line(text) }
    }

    /// Prints and flushes the result of a command whose exit code matters even if standard output
    /// is closed.
    pub fn write_result(&mut self, value: &impl Serialize, text: &str) -> Result<()> {
        ignore_closed_stdout(self.write_json_or_text(value, text).and_then(|()| self.flush()))
    }

    pub fn flush(&mut self) -> Result<()> {
        map_write_error(self.writer.flush())
    }

    /// Prints a table, or under `--json` one object per line.
    pub async fn write_rows<R: Row>(&mut self, rows: impl Stream<Item = Result<R>>) -> Result<()> {
        self.write_rows_with_header(R::HEADER, rows).await
    }

    /// Like [`Output::write_rows`], for a table whose columns depend on the command's flags.
    pub async fn write_rows_with_header<R: Row>(
        &mut self,
        header: &[impl Display],
        rows: impl Stream<Item = Result<R>>,
    ) -> Result<()> {
        let mut chunks =
            std::pin::pin!(rows.chunks(if self.is_json { 1 } else { TABLE_CHUNK_ROWS }));
        while let Some(rows) = chunks.next().await {
            let rows = rows.into_iter().collect::<Result<Vec<_>>>()?;
            if self.is_json {
                rows.iter().try_for_each(|row| self.write_json_line(row))?;
                continue;
            }
            let mut table = Table::new();
            table.load_style(presets::NOTHING).set_header(header);
            for row in &rows {
                table.add_row(row.format_cells().iter().map(|cell| to_single_line(cell)));
            }
            table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
            self.write_line(&table.trim_fmt())?;
        }
        Ok(())
    }
}

fn map_write_error(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(StdoutClosed.into()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints a line to standard error, ignoring write errors.
pub fn print_diagnostic(text: impl Display) {
    if logs::is_json() {
        return logs::log_diagnostic(&text.to_string());
    }
    io::stderr()
        .write_all(format!("{}\n", escape_control_chars(&text.to_string())).as_bytes())
        .ok();
}

/// Replaces each control or bidirectional formatting character in `text` with a JSON escape, so
/// JSON text keeps its value.
pub fn escape_control_chars(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| {
        let is_bidi_control = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        is_bidi_control || c.is_control() && c != '\n' && c != '\t'
    };
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut escaped_text = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        if is_unsafe(c) {
            _ = write!(escaped_text, "\\u{:04x}", u32::from(c))
        } else {
            escaped_text.push(c)
        }
    }
    escaped_text.into()
}

/// Like [`escape_control_chars`], but also replaces newlines and tabs, so that `text` cannot forge
/// output lines.
pub fn to_single_line(text: &str) -> String {
    escape_control_chars(text).replace(['\n', '\t'], " ")
}

/// Returns the first `EXCERPT_CHARS` characters of `text`, on one line.
pub fn format_excerpt(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((end, _)) => to_single_line(&text[..end]) + "…",
        None => to_single_line(text),
    }
}

/// Formats `count` with `noun`, which takes an `s` in the plural.
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The protocol's empty string is `null` in JSON output.
pub fn to_optional(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_json_value_is_preserved() {
        assert_eq!(
            escape_control_chars("a\x1b[2J\rb\r\n\tc\u{202e}"),
            "a\\u001b[2J\\u000db\n\tc\\u202e"
        );
        let text = "\u{9b}31m\u{7f}é";
        let json = escape_control_chars(&serde_json::to_string(text).unwrap()).into_owned();
        assert!(!json.contains(char::is_control), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}
