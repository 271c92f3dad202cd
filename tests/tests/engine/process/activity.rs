//! When a test kit may skip time.

use std::{sync::Arc, time::Duration};

use runlog_engine::Activity;
use runlog_sdk::{Group, Json, Worker, algorithm::Context, v1};
use runlog_tests::{wait_until, with_timeout};
use tokio::sync::Barrier;

use super::Fixture;

const DAY: Duration = Duration::from_secs(86_400);

#[tokio::test(flavor = "multi_thread")]
async fn a_run_is_busy_until_its_steps_result_has_committed() {
    let fixture = Fixture::new("{}");
    let node = fixture.start_node().await;
    let (client, engine) = (node.client(), node.get_engine());
    let barrier = Arc::new(Barrier::new(2));
    let step_barrier = barrier.clone();
    let group = Group::durable("f", move |cx: Context, _: Json| {
        let (timer, barrier) = (cx.sleep(DAY), step_barrier.clone());
        async move {
            let step = cx.step("wait", async move |_| {
                barrier.wait().await;
                barrier.wait().await;
                Ok(())
            });
            step.await?;
            timer.await;
            Ok(())
        }
    });
    let worker = Worker::new(client.clone()).group(group).agent("{name: f, algorithm: external}");
    let _worker = worker.start().await.unwrap();
    assert_eq!(engine.read_activity().await.unwrap(), Activity::Idle { next_timer_at: None });

    let started_at = engine.now();
    client.start("f").await.unwrap();
    with_timeout("the step", barrier.wait()).await;
    assert_eq!(engine.read_activity().await.unwrap(), Activity::Busy);

    let commit_guard = fixture.instrumentation.commit_lock.write().await;
    barrier.wait().await;
    wait_until("the server to receive the result", async || {
        let response = client.engine().list_workers(v1::ListWorkersRequest::default()).await;
        response.unwrap().get_ref().workers.iter().all(|worker| worker.leases == 0).then_some(())
    })
    .await;
    assert_eq!(engine.read_activity().await.unwrap(), Activity::Busy);

    drop(commit_guard);
    let next_timer_at =
        wait_until("the run to wait", async || match engine.read_activity().await.unwrap() {
            Activity::Idle { next_timer_at } => Some(next_timer_at.unwrap()),
            Activity::Busy => None,
        })
        .await;
    let set_at = next_timer_at - DAY.as_millis() as u64;
    assert!((started_at..=engine.now()).contains(&set_at), "{started_at} {set_at}");
}
