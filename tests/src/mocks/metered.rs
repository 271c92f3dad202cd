//! A mock provider that enforces limits on requests and tokens, and keeps a bill.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::Body,
    http::header::{CONTENT_TYPE, RETRY_AFTER},
    response::{IntoResponse, Response},
};
use futures::stream;
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;

use super::{
    get_items,
    model::{MockModel, Request, build_error_response},
};

/// Its token buckets hold this many seconds of a limit.
const BURST_S: f64 = 2.0;

#[derive(Clone, Copy)]
pub struct MeterSettings {
    pub requests_per_min: u32,
    pub tokens_per_min: u32,
    pub latency: Duration,
}

/// A request that was answered.
pub struct Charge {
    /// The request's last message.
    pub task: String,
    pub received_at: Instant,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

#[derive(Default)]
pub struct Meter {
    /// While it is set, every request gets a 401.
    pub is_key_revoked: bool,
    pub unauthorized_count: usize,
    pub rate_limited_count: usize,
    /// A request is billed when its reply is sent, so one whose client is gone by then is not.
    pub charges: Vec<Charge>,
    /// The used part of the request bucket and of the token bucket, and when they were last drained.
    used_amounts: [f64; 2],
    drained_at: Option<Instant>,
}

impl Meter {
    fn try_take(&mut self, settings: MeterSettings, tokens: u64) -> bool {
        let elapsed = self.drained_at.replace(Instant::now()).map(|time| time.elapsed());
        let rates = [settings.requests_per_min, settings.tokens_per_min]
            .map(|limit| f64::from(limit) / 60.0);
        let amounts = [1.0, tokens as f64];
        for (used, rate) in self.used_amounts.iter_mut().zip(rates) {
            *used = (*used - rate * elapsed.unwrap_or_default().as_secs_f64()).max(0.0);
        }
        let is_within_limits =
            (0..2).all(|index| self.used_amounts[index] + amounts[index] <= rates[index] * BURST_S);
        if is_within_limits {
            self.used_amounts = [0, 1].map(|index| self.used_amounts[index] + amounts[index]);
        }
        is_within_limits
    }
}

/// It serves chat completions without streaming.
pub struct MeteredProvider {
    mock: MockModel,
    meter: Arc<Mutex<Meter>>,
}

impl MeteredProvider {
    pub async fn start(settings: MeterSettings) -> Self {
        let meter = Arc::<Mutex<Meter>>::default();
        let handler_meter = meter.clone();
        let mock =
            MockModel::start(move |request| handle_request(&handler_meter, settings, request));
        Self { mock: mock.await, meter }
    }

    pub fn base_url(&self) -> String {
        self.mock.base_url()
    }

    pub fn lock_meter(&self) -> MutexGuard<'_, Meter> {
        self.meter.lock()
    }
}

fn handle_request(
    meter: &Arc<Mutex<Meter>>,
    settings: MeterSettings,
    request: &Request,
) -> Response {
    let last_message = get_items(&request.body["messages"]).last();
    let charge = Charge {
        task: last_message
            .and_then(|message| message["content"].as_str())
            .unwrap_or_default()
            .into(),
        received_at: Instant::now(),
        prompt_tokens: request.body["messages"].to_string().len() as u64 / 3,
        completion_tokens: 20 + request.index as u64 * 7 % 41,
    };
    let mut state = meter.lock();
    if state.is_key_revoked {
        state.unauthorized_count += 1;
        return build_error_response(401, "Incorrect API key provided.");
    }
    if !state.try_take(settings, charge.prompt_tokens + charge.completion_tokens) {
        state.rate_limited_count += 1;
        return ([(RETRY_AFTER, "1")], build_error_response(429, "Rate limit reached."))
            .into_response();
    }
    let body = json!({
        "choices": [{"message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": charge.prompt_tokens, "completion_tokens": charge.completion_tokens},
    });
    let meter = meter.clone();
    let send_body = async move {
        tokio::time::sleep(settings.latency).await;
        meter.lock().charges.push(charge);
        Ok::<_, Infallible>(body.to_string())
    };
    ([(CONTENT_TYPE, "application/json")], Body::from_stream(stream::once(send_body)))
        .into_response()
}
