//! A session delivers each acknowledged message once and in order, and an interruption abandons no
//! side effect.

use anyhow::{Context, Result, ensure};
use runlog_proto::{session::turn_run_id, v1};

use crate::{
    parse_data,
    sim::{
        history::History,
        observer::{RecordedRun, RecordedRuns},
    },
};

const DELIVERY_TYPES: [&str; 3] =
    ["aaa.session.message", "runlog.session.steered", "runlog.session.answered"];

pub fn check_messages(history: &History, records: &RecordedRuns) -> Result<()> {
    for ((session_key, nonce), response) in &history.message_responses {
        let session = &records[session_key];
        let is_delivery = |event: &&v1::Event| {
            DELIVERY_TYPES.contains(&&*event.r#type) && parse_data(event)["nonce"] == **nonce
        };
        let deliveries = Vec::from_iter(session.log.iter().filter(is_delivery));
        ensure!(
            deliveries.len() == 1,
            "promise 3: {nonce} was delivered {} times",
            deliveries.len()
        );
        let (delivery, data) = (deliveries[0], parse_data(deliveries[0]));
        let turn_id = turn_run_id(&session_key.1, data["turn"].as_u64().context("it has no turn")?);
        let reply = response.reply.as_ref().map(parse_data).unwrap_or_default();
        ensure!(
            reply["run_id"] == turn_id && response.message_seq == delivery.seq,
            "{nonce} belongs to {turn_id}, but its sender received {response:?}"
        );
        let turns = records.values().filter(|record| {
            (&record.run.tenant, &record.run.parent_run_id) == (&session_key.0, &session_key.1)
        });
        let steered_name = format!("\"runlog-steer-{}\"", data["queued_seq"]);
        let requests = turns.flat_map(|turn| turn.filter_by_type("aaa.llm.requested"));
        let copy_count: usize =
            requests.map(|event| event.data.matches(&steered_name).count()).sum();
        ensure!(
            copy_count == usize::from(delivery.r#type == "runlog.session.steered"),
            "promise 3: {nonce} was added to {copy_count} model requests"
        );
        if delivery.r#type == "runlog.session.answered" {
            let turn = &records[&(session_key.0.clone(), turn_id)];
            let mut answers = turn.filter_by_type("runlog.question.answered").map(parse_data);
            ensure!(
                answers.any(|answer| (&answer["call_id"], &answer["text"])
                    == (&data["call_id"], &data["text"])),
                "promise 2: {nonce} did not reach its question"
            );
        }
        let starts = session.filter_by_type("aaa.session.message");
        let queued_seqs =
            starts.map(|event| parse_data(event)["queued_seq"].as_u64().unwrap_or(event.seq));
        ensure!(queued_seqs.is_sorted(), "{session_key:?} started its turns out of order");
    }
    Ok(())
}

pub fn check_interruption(record: &RecordedRun) -> Result<()> {
    let Some(interruption) = record.filter_by_type("runlog.run.interrupted").next() else {
        return Ok(());
    };
    let forbidden_types = ["runlog.tool.interrupted", "aaa.tool.started", "aaa.llm.requested"];
    let mut later_events = record.log[interruption.seq as usize..].iter();
    let forbidden_event = later_events.find(|event| {
        // This request only makes the guards check the turn's message, and is never sent.
        forbidden_types.contains(&&*event.r#type)
            && parse_data(event)["tag"] != "runlog.message_check"
    });
    ensure!(
        forbidden_event.is_none(),
        "promise 4: after its interruption it has {forbidden_event:?}"
    );
    Ok(())
}
