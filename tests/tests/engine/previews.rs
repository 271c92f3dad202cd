//! Tests the previews of streamed text with real servers and workers.

use futures::TryStreamExt;
use runlog_kernel::state::call::LeaseToken;
use runlog_sdk::{
    Client, Items, ModelCall, Previews, Provider, Run, RunUpdate, Worker, WorkerHandle,
    model::{Message, ModelReply, Role},
    v1,
};
use runlog_tests::{TestEnvironment, read_event_data, with_timeout};
use tokio::sync::watch;

use crate::engine::sleep_ms;

/// Starts a run whose model streams `0 1 2 ` and so on, until the returned sender is dropped.
async fn start_counting_run(client: &Client) -> (Run, watch::Sender<()>, WorkerHandle) {
    let (sender, receiver) = watch::channel(());
    let provider = Provider::new("counter", move |call: ModelCall| {
        let receiver = receiver.clone();
        async move {
            let mut text = String::new();
            for number in (0..).take_while(|_| receiver.has_changed().is_ok()) {
                call.deltas.push(&format!("{number} "));
                text += &format!("{number} ");
                sleep_ms(10).await;
            }
            let mut reply = ModelReply::default();
            reply.response.message = Message::new(Role::Assistant, text);
            Ok(reply)
        }
    });
    let worker = Worker::new(client.clone()).provider(provider).start().await.unwrap();
    let agent = "{name: a, model: counter/m, stream: true}";
    (client.start("").definition(agent).task("Count.").await.unwrap(), sender, worker)
}

/// Appends the text that a watcher receives, as a terminal would.
struct Watcher {
    updates: Items<RunUpdate>,
    previews: Previews,
    text: String,
    preview_count: usize,
}

impl Watcher {
    fn new(run: &Run) -> Self {
        Self { updates: run.watch(0), previews: <_>::default(), text: "".into(), preview_count: 0 }
    }

    /// Returns whether the next update is a preview with new text, or `None` after the run's end.
    async fn read_update(&mut self) -> Option<bool> {
        let update = with_timeout("an update", self.updates.try_next()).await.unwrap()?;
        let is_preview = matches!(update, RunUpdate::Preview(_));
        self.preview_count += usize::from(is_preview);
        let Some(change) = self.previews.apply_update(&update) else { return Some(false) };
        assert!(!change.dropped, "{update:?} retracted {:?}", self.text);
        self.text += &change.added;
        Some(is_preview)
    }

    async fn wait_for_previews(&mut self, count: usize) {
        for _ in 0..count {
            while !self.read_update().await.expect("the run is open") {}
        }
    }

    /// Reads to the run's end, and checks that the text and the logged deltas equal the reply.
    async fn assert_complete(&mut self, run: &Run) {
        while self.read_update().await.is_some() {}
        let reply = &read_event_data(run, "aaa.llm.completed").await[0]["response"]["message"];
        assert_eq!(self.text, reply["content"]);
        let deltas = read_event_data(run, "aaa.llm.delta").await;
        assert_eq!(String::from_iter(deltas.iter().filter_map(|d| d["text"].as_str())), self.text);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn previewed_text_is_neither_lost_nor_repeated_after_a_server_kill() {
    let environment = TestEnvironment::create();
    let mut server = environment.start_server().await;
    let (run, model_handle, _worker) = start_counting_run(&server.create_client()).await;
    let mut watcher = Watcher::new(&run);
    watcher.wait_for_previews(3).await;
    server.restart().await;
    watcher.wait_for_previews(10).await;
    let mut late_watcher = Watcher::new(&run);
    late_watcher.wait_for_previews(1).await;
    drop(model_handle);
    watcher.assert_complete(&run).await;
    late_watcher.assert_complete(&run).await;
    environment.verify_store(&server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn watcher_on_another_server_receives_the_same_text_from_the_log() {
    let Some(environment) = TestEnvironment::try_for_cluster("previews") else { return };
    let (server, other_server) =
        (environment.start_server().await, environment.start_server().await);
    let (run, model_handle, _worker) = start_counting_run(&server.create_client()).await;
    let mut local_watcher = Watcher::new(&run);
    let mut remote_watcher = Watcher::new(&other_server.create_client().run(run.id()));
    local_watcher.wait_for_previews(3).await;
    while remote_watcher.text.is_empty() {
        remote_watcher.read_update().await.unwrap();
    }
    drop(model_handle);
    local_watcher.assert_complete(&run).await;
    remote_watcher.assert_complete(&run).await;
    assert_eq!(remote_watcher.preview_count, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_output_guard_or_redaction_withholds_previews() {
    let guards = "guards: [{name: words, denylist: [forbidden], stages: [output]}]";
    let check_config = async |config| {
        let environment = TestEnvironment::create();
        environment.write_file("runlog.yaml", config);
        let server = environment.start_server().await;
        let (run, model_handle, _worker) = start_counting_run(&server.create_client()).await;
        let mut watcher = Watcher::new(&run);
        watcher.read_update().await.unwrap();
        // Long enough for deltas before and after a commit.
        sleep_ms(400).await;
        let mut late_watcher = Watcher::new(&run);
        let stop_model = async {
            sleep_ms(200).await;
            drop(model_handle);
        };
        let read_to_end =
            async |watcher: &mut Watcher| while watcher.read_update().await.is_some() {};
        tokio::join!(read_to_end(&mut watcher), read_to_end(&mut late_watcher), stop_model);
        assert_eq!([watcher.text, late_watcher.text], ["", ""], "{config}");
        assert_eq!(read_event_data(&run, "aaa.llm.completed").await.len(), 1);
    };
    tokio::join!(check_config(guards), check_config("redaction: {}"));
}

#[tokio::test(flavor = "multi_thread")]
async fn deltas_with_a_wrong_secret_are_not_previewed() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let client = server.create_client();
    let providers = vec![v1::ProviderDeclaration { name: "manual".into(), capacity: 0 }];
    let hello = Some(v1::Hello { worker_id: "manual".into(), providers, ..Default::default() });
    let (requests, request_stream) = futures::channel::mpsc::unbounded();
    requests.unbounded_send(v1::WorkRequest { hello, ..Default::default() }).unwrap();
    let mut responses = client.engine().work(request_stream).await.unwrap().into_inner();
    let agent = "{name: a, model: manual/m, stream: true}";
    let run = client.start("").definition(agent).task("Count.").await.unwrap();
    let lease = loop {
        if let Some(task) = responses.message().await.unwrap().unwrap().tasks.pop() {
            break task.lease;
        }
        requests.unbounded_send(v1::WorkRequest::default()).unwrap();
    };
    let token = LeaseToken::parse(&lease).unwrap();
    let wrong_lease = LeaseToken { secret: !token.secret, ..token }.to_text();
    let mut watcher = Watcher::new(&run);
    for number in 1..=3 {
        let deltas = [(&wrong_lease, "wrong "), (&lease, "right ")].map(|(lease, text)| {
            v1::Delta { lease: lease.clone(), number, text: text.into(), ..Default::default() }
        });
        let request = v1::WorkRequest { deltas: deltas.into(), ..Default::default() };
        requests.unbounded_send(request).unwrap();
        while watcher.text.len() < 6 * number as usize {
            watcher.read_update().await.unwrap();
        }
    }
    assert_eq!(watcher.text, "right ".repeat(3));
}
