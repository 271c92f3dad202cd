//! Appends are atomic and idempotent, and the engine's types and ids cannot be forged.

use runlog_sdk::{catalog::OutcomeKind, v1};
use runlog_tests::{read_event_types, read_log};
use serde_json::json;

use crate::engine::{Fixture, build_event, get_error_reason, wait_for_outcome_kind};

#[tokio::test]
async fn append_is_idempotent_and_atomic() {
    let fixture = Fixture::new().await;
    let run = fixture.start_idle_run().await;
    let (event_a, event_b) =
        (build_event("a", "acme.a", r#"{"n": 1.50}"#), build_event("b", "acme.b", ""));
    let stored_events = run.append(vec![event_a.clone(), event_b.clone()], None).await.unwrap();
    assert_eq!(stored_events[0].data, r#"{"n":1.50}"#);
    assert_eq!(run.append(vec![event_a.clone(), event_b], Some(0)).await.unwrap(), stored_events);

    let original_log = read_log(&run).await;
    let (new_event, conflicting_event) =
        (build_event("c", "acme.c", ""), build_event("a", "acme.a", r#"{"n":2}"#));
    assert_eq!(
        get_error_reason(run.append(vec![new_event.clone(), conflicting_event], None).await),
        "EVENT_EXISTS"
    );
    assert_eq!(
        get_error_reason(run.append(vec![new_event.clone()], Some(stored_events[1].seq)).await),
        "SEQ_MISMATCH"
    );
    assert_eq!(read_log(&run).await, original_log);

    assert_eq!(
        run.append(vec![new_event], Some(stored_events[1].seq + 1)).await.unwrap()[0].seq,
        stored_events[1].seq + 1
    );
    run.cancel("").await.unwrap();
    assert_eq!(run.append(vec![event_a], None).await.unwrap()[0], stored_events[0]);
    assert_eq!(
        get_error_reason(run.append(vec![build_event("d", "acme.d", "")], None).await),
        "RUN_ENDED"
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn one_of_many_racing_appends_gets_the_expected_seq() {
    let fixture = Fixture::new().await;
    let run = fixture.start_idle_run().await;
    let next_seq = run.state().await.unwrap().next_seq;
    let appends = (0..20)
        .map(|n| run.append(vec![build_event(&format!("e{n}"), "acme.race", "")], Some(next_seq)));
    assert_eq!(
        futures::future::join_all(appends).await.iter().filter(|result| result.is_ok()).count(),
        1
    );
}

#[tokio::test]
async fn engine_event_types_ids_and_leases_cannot_be_forged() {
    let fixture = Fixture::new().await;
    let run = fixture.start_idle_run().await;
    let original_log = read_log(&run).await;
    let request_id = &original_log[3].id;
    for forged_event in [
        build_event("x", "aaa.tool.completed", r#"{"call_id":"c","name":"hang","result":1}"#),
        build_event("x", "aaa.run.completed", r#"{"kind":"success"}"#),
        build_event("x", "aaa.approval.granted", r#"{"call_id":"c"}"#),
        build_event("x", "runlog.timer.set", r#"{"kind":"k","delay_ms":1}"#),
        build_event(&format!("{request_id}:result"), "acme.own", ""),
        build_event(&format!("{}:completed", run.id()), "acme.own", ""),
        build_event(request_id, "acme.own", ""),
    ] {
        assert_eq!(
            get_error_reason(run.append(vec![forged_event.clone()], None).await),
            "INVALID",
            "{forged_event:?}"
        );
    }
    assert_eq!(get_error_reason(run.signal("aaa.llm.completed", json!({})).await), "INVALID");
    assert_eq!(
        get_error_reason(run.signal("aaa.approval.granted", json!({"call_id": "c"})).await),
        "NOT_PENDING"
    );
    let result = v1::TaskResult { lease: "made-up".into(), outcome: None };
    let response = fixture
        .client
        .engine()
        .complete_task(v1::CompleteTaskRequest { result: Some(result) })
        .await;
    assert_eq!(response.unwrap_err().code(), runlog_sdk::Code::InvalidArgument);
    assert_eq!(read_log(&run).await, original_log);

    run.signal("aaa.run.cancel", json!({"reason": "by signal"})).await.unwrap();
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Cancelled);
    assert_eq!(read_event_types(&run).await[5..7], ["run.cancel", "run.completed"]);
}

#[tokio::test]
async fn pages_respect_max_bytes_and_skip_no_event() {
    let fixture = Fixture::new().await;
    let run = fixture.start_idle_run().await;
    let padding = json!({"padding": "x".repeat(3_000)}).to_string();
    let events =
        (0..300).map(|n| build_event(&format!("e{n}"), ["acme.even", "acme.odd"][n % 2], &padding));
    run.append(events.collect(), None).await.unwrap();
    let (mut from_seq, mut ids) = (0, Vec::new());
    loop {
        let request = v1::ReadEventsRequest {
            run_id: run.id().into(),
            from_seq,
            max_bytes: 10_000,
            types: vec!["*.odd".into()],
        };
        let page = fixture.client.engine().read_events(request).await.unwrap().into_inner();
        assert!(page.events.len() <= 4);
        ids.extend(page.events.into_iter().map(|event| event.id));
        from_seq = page.next_seq;
        if !page.more {
            break;
        }
    }
    assert_eq!(ids, (1..300).step_by(2).map(|n| format!("e{n}")).collect::<Vec<_>>());
    fixture.verify_store().await;
}
