use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use runlog_config::Api;
use runlog_proto::model::{ModelResponse, Role, ToolCall};

use super::{stored::PrefixHasher, *};
use crate::models::{prompt::Params, tests::build_prompt};

/// Builds a system prompt, a task, and then `groups`: each is a message's text length and the
/// lengths of its tool results.
fn build_transcript(groups: &[(usize, Vec<usize>)]) -> Vec<Message> {
    let mut messages = vec![Message::new(Role::System, "rules"), Message::new(Role::User, "task")];
    for (group_index, (length, results)) in groups.iter().enumerate() {
        let ids = Vec::from_iter((0..results.len()).map(|n| format!("call_{group_index}_{n}")));
        let build_call = |id: &String| ToolCall { id: id.clone(), ..ToolCall::new("t", json!({})) };
        let role =
            if results.is_empty() && group_index % 2 == 1 { Role::User } else { Role::Assistant };
        let tool_calls = ids.iter().map(build_call).collect();
        messages.push(Message { tool_calls, ..Message::new(role, "é".repeat(*length)) });
        messages.extend(ids.into_iter().zip(results).map(|(id, length)| Message {
            tool_call_id: Some(id),
            ..Message::new(Role::Tool, "ü".repeat(*length))
        }));
    }
    messages
}

/// Plans repeatedly until there are messages to send, as successive attempts would.
fn fit_to_window(
    messages: &[Message],
    window: &ContextWindow,
    has_overflowed: bool,
) -> (Vec<Message>, serde_json::Value) {
    let params = Params::default();
    let mut policy = window.create_policy(build_prompt(Api::Scripted, messages, &params));
    if has_overflowed {
        policy.handle_overflow();
    }
    let mut summary: Option<ContextSummary> = None;
    loop {
        match policy.build_plan(summary.as_ref()) {
            ContextPlan::Unchanged => return (messages.to_vec(), json!(null)),
            ContextPlan::Shortened { messages, report } => {
                return (messages, report.decode().unwrap());
            }
            ContextPlan::Summarize(request) => {
                assert!(
                    request.estimate_tokens() <= estimate::estimate_transcript_tokens(messages)
                );
                let message = Message::new(Role::Assistant, "what happened");
                let response = ModelResponse { message, ..ModelResponse::default() };
                let next_summary = request.into_reply(messages, response).summary;
                assert!(
                    next_summary.as_ref().map(|stored_summary| stored_summary.upto)
                        > summary.map(|stored_summary| stored_summary.upto),
                    "no progress"
                );
                summary = next_summary;
            }
        }
    }
}

fn build_window(tokens: u64, summarize: bool) -> ContextWindow {
    let config = ContextConfig { summarize, reserve_output: Some(0), ..ContextConfig::default() };
    ContextWindow::new(tokens, config)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn p9_call_and_its_results_are_retained_or_dropped_together(
        groups in vec((0..40usize, vec(0..60usize, 0..4)), 1..9),
        summarize: bool,
        overflowed: bool,
    ) {
        let messages = build_transcript(&groups);
        for limit in 1..estimate::estimate_transcript_tokens(&messages) * 6 / 5 + 2 {
            let (sent, report) = fit_to_window(&messages, &build_window(limit, summarize), overflowed);
            let mut open = Vec::new();
            for message in &sent {
                match &message.tool_call_id {
                    Some(id) => prop_assert_eq!(Some(id), open.pop(), "at {}", limit),
                    None => {
                        prop_assert!(open.is_empty(), "at {}", limit);
                        open.extend(message.tool_calls.iter().rev().map(|call| &call.id));
                    }
                }
            }
            prop_assert!(open.is_empty());
            prop_assert_eq!(&sent[..2], &messages[..2]);
            prop_assert!(overflowed || sent.last() == messages.last());
            prop_assert!(report["still_over_target"] == true || estimate::estimate_transcript_tokens(&sent) <= limit);
        }
    }
}

#[test]
fn cheapest_sufficient_strategy_is_used() {
    let mut groups = vec![(10, vec![300]); 12];
    groups[0].1 = vec![20_000];
    let messages = build_transcript(&groups);
    let (truncate, clear) = ("truncate_tool_results", "clear_tool_results");
    for (tokens, summarize, expected) in [
        (20_000, true, json!(null)),
        (10_000, true, json!([truncate])),
        (3000, true, json!([truncate, clear])),
        (1500, false, json!([truncate, clear, "drop_oldest(12)"])),
    ] {
        assert_eq!(
            fit_to_window(&messages, &build_window(tokens, summarize), false).1["applied"],
            expected
        );
    }
    assert_eq!(
        fit_to_window(&messages, &build_window(1500, true), false).1["applied"][0],
        "stored_summary"
    );
}

#[test]
fn recent_result_is_truncated_only_after_provider_rejects_it() {
    let (messages, window) = (build_transcript(&[(0, vec![50_000])]), build_window(2000, true));
    let (sent_messages, report) = fit_to_window(&messages, &window, false);
    assert!(sent_messages == messages && report["still_over_target"] == true);
    let (sent_messages, report) = fit_to_window(&messages, &window, true);
    assert_eq!(report["applied"], json!(["truncate_recent_results"]));
    assert!(estimate::estimate_transcript_tokens(&sent_messages) < 1000);
}

#[test]
fn summary_matches_only_the_hashed_prefix() {
    let short_transcript = [Message::new(Role::User, "hi")];
    assert_eq!(
        PrefixHasher::new(&short_transcript).hash_prefix(1),
        "7e21b255a15d60494e1a49b7a879bcd5"
    );

    let (original, fork) = ([1, 2, 3, 4], [1, 2, 9, 4]);
    let [original, fork] =
        [original, fork].map(|lengths| build_transcript(&lengths.map(|n| (n, vec![]))));
    let summary = |upto| ContextSummary {
        upto,
        prefix_hash: PrefixHasher::new(&original).hash_prefix(upto),
        text: "s".into(),
    };
    let find_longest = |messages| {
        stored::find_longest_matching_summary(vec![summary(5), summary(3), summary(4)], messages)
    };
    assert_eq!(
        (find_longest(&original), find_longest(&fork)),
        (Some(summary(5)), Some(summary(4)))
    );
    assert_eq!(find_longest(&short_transcript), None);
}
