//! An operator's day: a scheduled batch runs beside live chats at a provider's limits, while the key
//! goes wrong, a server is killed and the budget runs out.
//!
//! `RUNLOG_FLEET_RUNS`, `RUNLOG_FLEET_SERVERS` and `RUNLOG_FLEET_REQUESTS_PER_MIN` set its size. The
//! figures that depend on timing are asserted only if the first is set.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, body::Bytes, http::HeaderMap, routing::post};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use runlog_sdk::{Client, Run, catalog::Budget, v1};
use runlog_tests::{
    Server, TIMEOUT, TestEnvironment,
    mocks::{
        metered::{Meter, MeterSettings, MeteredProvider},
        model::API_KEY,
    },
    wait_until, with_timeout,
};
use serde_json::json;
use standardwebhooks::Webhook;
use tokio::{net::TcpListener, sync::SetOnce};

const WEBHOOK_SECRET: &str = "whsec_YSBzZWNyZXQgZm9yIHRoZSBmbGVldCB0ZXN0";
const CHAT_INTERVAL: Duration = Duration::from_millis(250);
const MAX_UNMEASURED_CHATS: usize = 3;
const LATENCY: Duration = Duration::from_millis(200);
/// The prices of a prompt token and of a completion token, in micro-dollars.
const PRICES: (u64, u64) = (2, 10);

/// When each chat message was sent.
type SendTimes = Mutex<BTreeMap<String, Instant>>;

fn read_setting(name: &str) -> Option<usize> {
    let text = std::env::var(format!("RUNLOG_FLEET_{name}")).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("RUNLOG_FLEET_{name} is not a number")))
}

/// Returns the URL of a receiver, and the bodies whose signatures it has verified.
async fn start_webhook_receiver() -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, bodies) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (url, shared_bodies) =
        (format!("http://{}/", listener.local_addr().unwrap()), bodies.clone());
    let handle_request = move |headers: HeaderMap, body: Bytes| async move {
        Webhook::new(WEBHOOK_SECRET)
            .unwrap()
            .verify(&body, &headers)
            .expect("the signature is valid");
        shared_bodies.lock().push(String::from_utf8_lossy(&body).into_owned());
    };
    tokio::spawn(
        axum::serve(listener, Router::new().route("/", post(handle_request))).into_future(),
    );
    (url, bodies)
}

/// Sends a message to a new session of high priority at each `CHAT_INTERVAL`, until `stop` is set.
/// Then waits for the last replies.
async fn run_chats(client: &Client, send_times: &SendTimes, stop: &SetOnce<()>) {
    let ticks = futures::stream::iter(0..).then(async |index: u64| {
        tokio::time::sleep(CHAT_INTERVAL).await;
        index
    });
    let run_chat = async |index| {
        let (agent, priority) = ("chat".into(), v1::Priority::High.into());
        let request = v1::CreateSessionRequest { agent, priority, ..Default::default() };
        let (session, text) =
            (client.create_session(request).await.unwrap(), format!("chat {index}"));
        send_times.lock().insert(text.clone(), Instant::now());
        session.send(&text).await.unwrap().reply().await.unwrap();
    };
    // A machine that is slow must not be overloaded, but a measurement must not wait for slow chats.
    let max_chat_count = read_setting("RUNS").map_or(Some(MAX_UNMEASURED_CHATS), |_| None);
    ticks.take_until(stop.wait()).for_each_concurrent(max_chat_count, run_chat).await;
}

async fn start_scheduled_batch(client: &Client, run_count: usize) -> Run {
    let node = json!({"id": "items", "over": format!("range({run_count})"), "max_parallel": run_count / 10 + 1,
                      "agent": {"name": "item"}, "input": "item ${item}", "on_error": "continue"});
    let budget = json!({"max_steps": run_count * 7 / 10, "on_exhausted": "pause"});
    let agent = json!({"name": "batch", "algorithm": "workflow", "model": "mock/m", "nodes": [node], "budget": budget});
    client.put_agent(agent.to_string()).await.unwrap();
    let (agent, priority) = ("batch".into(), v1::Priority::Low.into());
    let settings = v1::ScheduleSettings { every_ms: 1_000, agent, priority, ..Default::default() };
    client.schedule("batch").put(settings).await.unwrap();
    let batch = wait_until("the schedule to fire", async || {
        let filter = v1::ListRunsRequest { agent: "batch".into(), ..Default::default() };
        client.runs(filter).try_next().await.unwrap()
    });
    let batch = client.run(batch.await.run_id);
    client.schedule("batch").pause().await.unwrap();
    batch
}

/// Takes the batch through each fault to its end. Returns the requests a minute that the provider
/// accepted before the budget ran out.
async fn operate_batch(
    client: &Client,
    provider: &MeteredProvider,
    servers: &mut [Server],
    run_count: usize,
) -> f64 {
    let wait_for_meter = async |description, condition: &dyn Fn(&Meter) -> bool| {
        wait_until(description, async || condition(&provider.lock_meter()).then_some(())).await
    };
    let batch = start_scheduled_batch(client, run_count).await;
    wait_for_meter("the batch to begin", &|meter| meter.charges.len() >= run_count / 5).await;
    provider.lock_meter().is_key_revoked = true;
    wait_for_meter("calls to fail", &|meter| meter.unauthorized_count >= run_count / 10).await;
    provider.lock_meter().is_key_revoked = false;
    wait_for_meter("the batch to continue", &|meter| meter.charges.len() >= run_count * 2 / 5)
        .await;
    match servers {
        [only_server] => only_server.restart().await,
        _ => servers[servers.len() - 1].process.kill().await,
    }
    wait_until("the budget to run out", async || batch.state().await.unwrap().paused.then_some(()))
        .await;
    let requests_per_min = {
        // The last calls before the pause wait for those that the killed server has lost.
        let meter = provider.lock_meter();
        let charges = &meter.charges[..meter.charges.len().min(run_count * 6 / 10)];
        let duration = charges[charges.len() - 1].received_at - charges[0].received_at;
        (charges.len() + meter.unauthorized_count) as f64 * 60.0 / duration.as_secs_f64()
    };
    batch
        .update_budget(Budget { max_steps: Some(run_count as u64), ..Budget::default() })
        .await
        .unwrap();
    let failed_item_count =
        with_timeout("the batch to end", batch.wait()).await.unwrap().failed_items;
    assert!(failed_item_count > 0);
    let retry = batch.retry().await.unwrap();
    let state = with_timeout("the retry to end", retry.wait()).await.unwrap();
    assert_eq!((&*state.status, state.failed_items), ("success", 0));
    requests_per_min
}

#[tokio::test(flavor = "multi_thread")]
async fn batch_beside_chats_stays_within_the_limits_and_usage_matches_the_bill() {
    let (run_count, server_count) =
        (read_setting("RUNS").unwrap_or(80), read_setting("SERVERS").unwrap_or(1));
    let requests_per_min =
        read_setting("REQUESTS_PER_MIN").unwrap_or((15 * run_count).min(6_000)) as u32;
    let tokens_per_min = 80 * requests_per_min;
    let environment = match server_count {
        1 => TestEnvironment::create(),
        _ => TestEnvironment::try_for_cluster("the fleet test")
            .expect("several servers need FoundationDB"),
    };
    let provider = MeteredProvider::start(MeterSettings {
        requests_per_min,
        tokens_per_min,
        latency: LATENCY,
    })
    .await;
    let (webhook_url, webhook_bodies) = start_webhook_receiver().await;
    let config = json!({
        "providers": {"mock": {
            "api": "openai-chat", "base_url": provider.base_url(), "api_key_env": "MOCK_KEY", "lease_ttl_s": 5,
            "requests_per_min": requests_per_min, "tokens_per_min": tokens_per_min,
            "models": {"m": {"price_in_per_mtok": PRICES.0, "price_out_per_mtok": PRICES.1}},
        }},
        "webhooks": {"done": {"url": webhook_url, "types": ["runlog.run.paused"], "secret_env": "HOOK"}},
    });
    environment.write_file("runlog.yaml", config.to_string());
    let mut servers = Vec::new();
    for _ in 0..server_count {
        let variables = [("MOCK_KEY", API_KEY), ("HOOK", WEBHOOK_SECRET)];
        servers.push(environment.start_server_with(|command| _ = command.envs(variables)).await);
    }
    let urls = Vec::from_iter(servers.iter().map(|server| server.url.clone()));
    let client = Client::connect_any(urls).unwrap().with_patience(TIMEOUT);
    client.put_agent("{name: chat, model: mock/m}").await.unwrap();

    let (send_times, stop) = (SendTimes::default(), SetOnce::new());
    let run_batch = async {
        let requests_per_min = operate_batch(&client, &provider, &mut servers, run_count).await;
        stop.set(()).unwrap();
        requests_per_min
    };
    let (used_requests_per_min, ()) =
        tokio::join!(run_batch, run_chats(&client, &send_times, &stop));
    wait_until("the webhook", async || webhook_bodies.lock().pop()).await;
    let usage = client.usage(v1::ListUsageRequest::default()).try_next().await.unwrap().unwrap();
    environment.verify_store(&servers[0]).await;

    let meter = provider.lock_meter();
    // A reply that was sent to a server as it was killed is billed, and is then requested again.
    let last_charges =
        BTreeMap::from_iter(meter.charges.iter().map(|charge| (&charge.task, charge)));
    let lost_reply_count = meter.charges.len() - last_charges.len();
    assert_eq!(last_charges.keys().filter(|task| task.starts_with("item")).count(), run_count);
    let (tokens, micro_dollars) = last_charges.values().fold((0, 0), |(tokens, cost), charge| {
        let charge_cost = charge.prompt_tokens * PRICES.0 + charge.completion_tokens * PRICES.1;
        (tokens + charge.prompt_tokens + charge.completion_tokens, cost + charge_cost)
    });
    assert_eq!((usage.tokens, (usage.cost * 1e6).round() as u64), (tokens, micro_dollars));
    // The killed server had no more calls in flight than the map allows, and a few chats.
    assert!(
        lost_reply_count <= run_count / 10 + 5,
        "{lost_reply_count} replies were paid for twice"
    );

    let send_times = send_times.lock();
    let chat_waits = last_charges
        .iter()
        .filter_map(|(task, charge)| Some(charge.received_at - *send_times.get(*task)?));
    let mut chat_waits = Vec::from_iter(chat_waits);
    chat_waits.sort_unstable();
    let [median_wait, p95_wait, max_wait] =
        [50, 95, 100].map(|percent| chat_waits[(chat_waits.len() - 1) * percent / 100]);
    let rejected_percent = 100.0 * meter.rate_limited_count as f64 / meter.charges.len() as f64;
    let used_percent = 100.0 * used_requests_per_min / f64::from(requests_per_min);
    println!(
        "{run_count} runs on {server_count} servers: {rejected_percent:.2}% 429s, {used_percent:.1}% of the \
         request limit used, {lost_reply_count} replies paid for twice; {} chats waited {median_wait:.0?} \
         (median), {p95_wait:.0?} (95%), {max_wait:.0?} (maximum, which includes a lease that the kill may have lost)",
        chat_waits.len()
    );
    if read_setting("RUNS").is_some() {
        assert!(
            rejected_percent < 1.0 && used_percent >= 90.0 && p95_wait < Duration::from_secs(1)
        );
    }
}
