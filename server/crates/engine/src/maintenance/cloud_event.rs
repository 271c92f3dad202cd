//! Serializes and parses logs as JSON Lines of structured-mode CloudEvents 1.0.

use std::{borrow::Cow, io::BufRead};

use jiff::Timestamp;
use runlog_common::error::{Error, Result};
use runlog_proto::{DEFAULT_TENANT, Json, limits::MAX_PAYLOAD_BYTES, v1};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The maximum payload size, doubled to allow for the envelope and other writers' whitespace.
const MAX_LINE_BYTES: usize = 2 * MAX_PAYLOAD_BYTES;
const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(Serialize)]
pub struct CloudEvent<'a> {
    specversion: &'static str,
    id: &'a str,
    /// The scope in which `id` is unique. Consumers treat equal (`source`, `id`) pairs as
    /// duplicates.
    source: String,
    r#type: &'a str,
    datacontenttype: &'static str,
    tenant: &'a str,
    #[serde(flatten)]
    in_run: Option<RunAttributes<'a>>,
    data: &'a RawValue,
}

#[derive(Serialize)]
struct RunAttributes<'a> {
    time: String,
    /// The component that wrote the event: its `source` in the log.
    producer: &'a str,
    stream: &'a str,
    runid: &'a str,
    seq: u64,
    traceid: &'a str,
    correlationid: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    causationid: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    aaameta: &'a str,
}

impl<'a> CloudEvent<'a> {
    pub fn from_event(event: &'a v1::Event) -> Result<Self> {
        let time = event.time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok());
        let in_run = RunAttributes {
            time: time.ok_or_else(|| Error::invalid(&event.id, "it has no time"))?.to_string(),
            producer: &event.source,
            stream: &event.run_id,
            runid: &event.run_id,
            seq: event.seq,
            traceid: &event.correlation_id,
            correlationid: &event.correlation_id,
            causationid: &event.causation_id,
            aaameta: &event.meta,
        };
        let base_event =
            Self::new_without_run(&event.tenant, &event.id, &event.r#type, &event.data)?;
        let source = format!("/tenants/{}/runs/{}", event.tenant, event.run_id);
        Ok(Self { source, in_run: Some(in_run), ..base_event })
    }

    /// Appends `scope` to `source`, for an `id` that is unique only within it. `scope` must be
    /// valid in a URI path.
    pub fn with_scope(self, scope: &str) -> Self {
        Self { source: format!("{}/{scope}", self.source), ..self }
    }

    pub fn write_line(&self, text: &mut String) {
        *text += &serde_json::to_string(self).expect("an event always serializes");
        text.push('\n');
    }

    pub fn new_without_run(
        tenant: &'a str,
        id: &'a str,
        r#type: &'a str,
        data: &'a str,
    ) -> Result<Self> {
        Ok(Self {
            specversion: "1.0",
            id,
            source: format!("/tenants/{tenant}/{type}"),
            r#type,
            datacontenttype: "application/json",
            tenant,
            in_run: None,
            data: serde_json::from_str(data).map_err(|error| Error::invalid(id, error))?,
        })
    }
}

/// A parsed line.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    /// The 1-based line number.
    pub number: u64,
    /// `run_id` is empty if the event belongs to no run.
    pub event: v1::Event,
}

/// Builds a validation error that attributes `cause` to line `number`.
pub fn build_line_error(number: u64, cause: impl std::fmt::Display) -> Error {
    // The JSON parser receives one line at a time, so its own line number is always 1.
    Error::invalid(
        &format!("line {number}"),
        cause.to_string().replace(" at line 1 column", " at column"),
    )
}

#[derive(Deserialize)]
#[serde(expecting = "a CloudEvent, which is a JSON object")]
struct RawCloudEvent<'a> {
    #[serde(borrow)]
    specversion: Cow<'a, str>,
    id: String,
    source: String,
    /// Other writers and older exports store this in `source`.
    producer: Option<String>,
    r#type: String,
    tenant: Option<String>,
    runid: Option<String>,
    seq: Option<Seq>,
    time: Option<String>,
    causationid: Option<String>,
    correlationid: Option<String>,
    aaameta: Option<String>,
    data: Json,
}

/// CloudEvents lets a transport turn any extension into a string.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a `seq` that is a whole number")]
enum Seq {
    Number(u64),
    Text(String),
}

fn parse_event(text: &str, tenant: &str) -> Result<v1::Event> {
    let fields: RawCloudEvent = serde_json::from_str(text).map_err(|error| {
        let hint = if error.is_data() { "" } else { ": each line must be one whole JSON object" };
        Error::Invalid(format!("{error}{hint}"))
    })?;
    if fields.specversion != "1.0" {
        return Err(Error::invalid("specversion", "only 1.0 is known"));
    }
    if !fields.data.is_object() {
        return Err(Error::invalid("data", "not a JSON object"));
    }
    let missing_field_error = |field| Error::Invalid(format!("a run's event needs a `{field}`"));
    let (seq, time) = match (&fields.runid, fields.seq, fields.time) {
        (None, None, _) => (0, None),
        (None, Some(_), _) => return Err(missing_field_error("runid")),
        (Some(id), ..) if id.is_empty() => return Err(missing_field_error("runid")),
        (_, None, _) => return Err(missing_field_error("seq")),
        (_, _, None) => return Err(missing_field_error("time")),
        (_, Some(seq), Some(time)) => {
            let seq = match seq {
                Seq::Number(seq) => seq,
                Seq::Text(text) => text.parse().map_err(|error| Error::invalid("seq", error))?,
            };
            let time: Timestamp = time.parse().map_err(|error| Error::invalid("time", error))?;
            let (seconds, nanos) = (time.as_second(), time.subsec_nanosecond());
            (seq, Some(prost_types::Timestamp { seconds, nanos }))
        }
    };
    Ok(v1::Event {
        id: fields.id,
        r#type: fields.r#type,
        source: fields.producer.unwrap_or(fields.source),
        run_id: fields.runid.unwrap_or_default(),
        seq,
        time,
        tenant: fields.tenant.unwrap_or_else(|| tenant.into()),
        data: fields.data.as_str().into(),
        claimed: false,
        causation_id: fields.causationid.unwrap_or_default(),
        correlation_id: fields.correlationid.unwrap_or_default(),
        meta: fields.aaameta.unwrap_or_default(),
    })
}

/// Splits text that arrives in chunks of any size into parsed lines.
pub struct LineReader {
    tenant: String,
    line_count: u64,
    partial_line: Vec<u8>,
}

impl LineReader {
    /// `tenant` is the default for lines without a `tenant` attribute.
    pub fn new(tenant: &str) -> Self {
        Self { tenant: tenant.into(), line_count: 0, partial_line: Vec::new() }
    }

    /// The size of the buffered partial line.
    pub fn buffered_bytes(&self) -> usize {
        self.partial_line.len()
    }

    /// Consumes the next line from `chunk`. An empty `chunk` marks the end of input. Returns `None`
    /// for a blank or incomplete line.
    pub fn read_line(&mut self, chunk: &mut &[u8]) -> Result<Option<Line>> {
        let is_end = chunk.is_empty();
        let max_bytes = (MAX_LINE_BYTES + 1 - self.partial_line.len()).min(chunk.len());
        let read_result = (&chunk[..max_bytes]).read_until(b'\n', &mut self.partial_line);
        *chunk = &chunk[read_result.expect("reading a slice cannot fail")..];
        if self.partial_line.len() > MAX_LINE_BYTES {
            return Err(build_line_error(
                self.line_count + 1,
                format_args!("over {MAX_LINE_BYTES} bytes long"),
            ));
        }
        if !is_end && !self.partial_line.ends_with(b"\n") {
            return Ok(None);
        }
        self.line_count += 1;
        let (number, bytes) = (self.line_count, std::mem::take(&mut self.partial_line));
        let text = str::from_utf8(&bytes).map_err(|_| {
            build_line_error(number, "not UTF-8 text: unpack a compressed file first")
        })?;
        // Concatenated files each have their own byte order mark.
        let text = Some(text.trim_start_matches(BYTE_ORDER_MARK).trim_end());
        let event = text
            .filter(|text| !text.is_empty())
            .map(|text| parse_event(text, &self.tenant))
            .transpose();
        Ok(event
            .map_err(|error| build_line_error(number, error))?
            .map(|event| Line { number, event }))
    }
}

/// Parses the lines of `file`, up to and including the first invalid one.
pub fn read_lines(mut file: impl BufRead) -> impl Iterator<Item = Result<Line>> {
    let (mut reader, mut is_finished) = (LineReader::new(DEFAULT_TENANT), false);
    std::iter::from_fn(move || {
        while !is_finished {
            let line = match file.fill_buf() {
                Ok(mut chunk) => {
                    let (length, line) = (chunk.len(), reader.read_line(&mut chunk));
                    let consumed_bytes = length - chunk.len();
                    file.consume(consumed_bytes);
                    is_finished = length == 0;
                    line
                }
                Err(error) => Err(Error::Invalid(error.to_string())),
            };
            is_finished |= line.is_err();
            if let Some(line) = line.transpose() {
                return Some(line);
            }
        }
        None
    })
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    const LINE: &str = concat!(
        r#"{"specversion":"1.0","id":"e","source":"/tenants/acme/runs/r","type":"acme.paid","#,
        r#""datacontenttype":"application/json","tenant":"acme","time":"2027-01-02T09:01:10.637Z","#,
        r#""producer":"client","#,
        r#""stream":"r","runid":"r","seq":4,"traceid":"r","correlationid":"r","data":{"é":1.50}}"#
    );

    fn parse_lines(text: &str, chunk_bytes: usize) -> Result<Vec<Line>> {
        read_lines(BufReader::with_capacity(chunk_bytes, text.as_bytes())).collect()
    }

    #[test]
    fn line_round_trips_regardless_of_whitespace_and_chunk_size() {
        let text = format!("\u{feff}{LINE}\r\n\r\n \n{}", LINE.replace(":4", r#": "4""#));
        for chunk_bytes in [1, 7, 1 << 16] {
            let lines = parse_lines(&text, chunk_bytes).unwrap();
            assert_eq!(lines.iter().map(|line| line.number).collect::<Vec<_>>(), [1, 4]);
            for Line { event, .. } in &lines {
                assert_eq!(
                    serde_json::to_string(&CloudEvent::from_event(event).unwrap()).unwrap(),
                    LINE
                );
            }
        }
    }

    #[test]
    fn missing_producer_defaults_to_source() {
        let legacy_line =
            LINE.replace(r#""producer":"client","#, "").replace("/tenants/acme/runs/r", "client");
        assert_eq!(parse_lines(&legacy_line, 64).unwrap(), parse_lines(LINE, 64).unwrap());
        assert_eq!(parse_lines(&legacy_line, 64).unwrap()[0].event.source, "client");
    }

    #[test]
    fn parse_error_reports_line_number_and_cause() {
        for (pattern, replacement, expected_error) in [
            ("}}", "}", "EOF while parsing an object at column"),
            (LINE, "[", "each line must be one whole JSON object"),
            (r#""seq":4,"#, "", "needs a `seq`"),
            (r#""runid":"r","#, "", "needs a `runid`"),
            (":4", ":-4", "whole number"),
            ("2027-01-02", "yesterday", "time: "),
            (r#"{"é":1.50}"#, "[]", "data: not a JSON object"),
        ] {
            let text = format!("{LINE}\n\n{}\n{LINE}", LINE.replace(pattern, replacement));
            let message = parse_lines(&text, 64).unwrap_err().to_string();
            assert!(
                message.starts_with("line 3: ") && message.contains(expected_error),
                "{message}"
            );
        }
    }
}
