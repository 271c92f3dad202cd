use futures::FutureExt;
use runlog_proto::model::{DeltaKind, ReplyDelta};

use super::*;

const INCARNATION: u64 = 7;

fn build_run_key(tenant: &str) -> RunKey {
    RunKey::new(tenant, "run")
}

fn build_position(request: &str, next_seq: u64) -> Option<ReplyPosition> {
    let (incarnation, request) = (INCARNATION, request.into());
    Some(ReplyPosition { incarnation, request, attempt: 1, next_seq, last_delta_number: 0 })
}

fn push_fragment(writer: &PreviewWriter, number: u32, kind: DeltaKind, text: &str) -> bool {
    let mut content = ReplyDelta::default();
    content.push(kind, text);
    writer.push_delta(Delta { number, content })
}

fn push_text(writer: &PreviewWriter, number: u32, text: &str) -> bool {
    push_fragment(writer, number, DeltaKind::Text, text)
}

fn observe_event(reader: &mut PreviewReader, seq: u64, event_type: &str, request: &str) {
    let (r#type, causation_id) = (event_type.into(), request.into());
    reader.observe_events(&[v1::Event { seq, r#type, causation_id, ..Default::default() }]);
}

/// Returns the available previews, each as `<offset>:<text>`.
fn read_previews(reader: &mut PreviewReader) -> Vec<String> {
    let previews = reader.wait_for_previews().now_or_never().unwrap_or_default();
    previews.iter().map(|preview| format!("{}:{}", preview.offset, preview.text)).collect()
}

/// Returns a writer for the request `a` and a reader, both at seq 1.
fn create_pair(registry: &Arc<PreviewRegistry>) -> (PreviewWriter, PreviewReader) {
    let writer = registry.create_writer(&build_run_key("t"));
    writer.advance(0, build_position("a", 1));
    (writer, registry.create_reader(&build_run_key("t"), INCARNATION, 1))
}

#[test]
fn offsets_count_from_the_last_delta_event_that_the_watcher_sent() {
    let registry = Arc::default();
    let (writer, mut reader) = create_pair(&registry);
    push_text(&writer, 1, "é");
    assert_eq!(read_previews(&mut reader), ["0:é"]);
    push_text(&writer, 2, "bb");
    push_text(&writer, 3, "c");
    assert_eq!(read_previews(&mut reader), ["2:bbc"]);

    // The watcher reads a commit from the store before the writer learns of it.
    observe_event(&mut reader, 1, "aaa.llm.delta", "a");
    push_text(&writer, 4, "d");
    assert!(read_previews(&mut reader).is_empty());
    writer.advance(2, build_position("a", 2));
    assert_eq!(read_previews(&mut reader), ["1:d"]);

    // The writer learns of a commit first.
    push_text(&writer, 5, "e");
    writer.advance(4, build_position("a", 3));
    assert!(read_previews(&mut reader).is_empty());
    observe_event(&mut reader, 2, "aaa.llm.delta", "a");
    assert_eq!(read_previews(&mut reader), ["0:e"]);

    let mut later_reader = registry.create_reader(&build_run_key("t"), INCARNATION, 3);
    assert_eq!(read_previews(&mut later_reader), ["0:e"]);
}

#[test]
fn each_kind_and_call_has_its_own_offset() {
    let (writer, mut reader) = create_pair(&Arc::default());
    let arguments = |index| DeltaKind::Arguments { index, name: "tool" };
    let kinds = [DeltaKind::Reasoning, DeltaKind::Text, arguments(0), arguments(1)];
    for (number, kind) in (1..).zip(kinds.iter().chain(&kinds)) {
        push_fragment(&writer, number, *kind, &number.to_string());
    }
    let expected = ["0:1", "0:2", "0:3", "0:4", "1:5", "1:6", "1:7", "1:8"];
    assert_eq!(read_previews(&mut reader), expected);
}

#[test]
fn only_an_event_that_may_end_the_attempt_suspends_its_previews() {
    let (writer, mut reader) = create_pair(&Arc::default());
    observe_event(&mut reader, 1, "aaa.llm.delta", "another request");
    push_text(&writer, 1, "a");
    assert_eq!(read_previews(&mut reader), ["0:a"]);
    observe_event(&mut reader, 2, "runlog.llm.attempt_failed", "a");
    push_text(&writer, 2, "b");
    assert!(read_previews(&mut reader).is_empty());
}

#[test]
fn text_is_withheld_from_other_tenants_and_incarnations_and_without_a_position() {
    let registry = Arc::default();
    let (writer, mut reader) = create_pair(&registry);
    push_text(&writer, 1, "a");
    for (tenant, incarnation) in [("other", INCARNATION), ("t", INCARNATION + 1)] {
        let mut other_reader = registry.create_reader(&build_run_key(tenant), incarnation, 1);
        assert!(read_previews(&mut other_reader).is_empty());
    }
    writer.clear_position();
    assert!(read_previews(&mut reader).is_empty());
}

#[test]
fn a_new_connection_replaces_the_old_one_and_skips_logged_deltas() {
    let registry = Arc::default();
    let (old_writer, mut reader) = create_pair(&registry);
    push_text(&old_writer, 1, "a");
    push_text(&old_writer, 2, "b");
    push_text(&old_writer, 3, "c");
    assert_eq!(read_previews(&mut reader), ["0:abc"]);

    let new_writer = registry.create_writer(&build_run_key("t"));
    assert!(push_text(&new_writer, 1, "a"));
    observe_event(&mut reader, 1, "aaa.llm.delta", "a");
    new_writer.advance(2, build_position("a", 2));
    assert!(!push_text(&new_writer, 2, "b"));
    push_text(&new_writer, 3, "c");
    push_text(&old_writer, 4, "d");
    assert_eq!(read_previews(&mut reader), ["0:c"]);

    drop((old_writer, new_writer, reader));
    assert!(registry.runs.lock().is_empty());
    assert_eq!(registry.buffer_count.load(Relaxed), 0);
}
