//! `runlog export` and `runlog import`.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use runlog_engine::cloud_event::CloudEvent;
use runlog_sdk::{Client, Code, v1};
use serde::Serialize;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{
    args::GlobalArgs,
    output::{Output, print_diagnostic, to_single_line},
};

/// The number of runs whose first page is prefetched, to hide round-trip latency.
const PREFETCH_RUN_COUNT: usize = 8;
const CHUNK_BYTES: usize = 256 << 10;
const BUFFERED_CHUNK_COUNT: usize = 4;
const TICK_INTERVAL: Duration = Duration::from_millis(100);

/// Draws on standard error if that is a terminal. Without a `length`, it shows only a counter.
fn create_progress_bar(
    length: Option<u64>,
    bar_template: &str,
    spinner_template: &str,
) -> Result<ProgressBar> {
    let (bar, template) = match length {
        Some(length) => {
            (ProgressBar::new(length), format!("{{wide_bar}} {bar_template} {{eta}} left"))
        }
        None => (ProgressBar::no_length(), format!("{{spinner}} {spinner_template}")),
    };
    bar.set_style(ProgressStyle::with_template(&template)?);
    bar.enable_steady_tick(TICK_INTERVAL);
    Ok(bar.with_finish(ProgressFinish::AndClear))
}

/// Prints only the events of the runs `ids`.
pub async fn export_logs(client: &Client, output: &mut Output, ids: Vec<String>) -> Result<()> {
    let logs = stream::iter(ids).map(|id| client.run(id).history(0).into_future());
    let mut events =
        logs.buffered(PREFETCH_RUN_COUNT).flat_map(|(first_event, remaining_events)| {
            stream::iter(first_event).chain(remaining_events)
        });
    while let Some(event) = events.try_next().await? {
        output.write_json_line(&CloudEvent::from_event(&event)?)?;
    }
    Ok(())
}

/// Exports the trees of `run_ids`. If it is empty, exports all data of one tenant or of every
/// tenant.
pub async fn export_runs(
    client: &Client,
    output: &mut Output,
    globals: &GlobalArgs,
    run_ids: Vec<String>,
) -> Result<()> {
    let all_tenants = run_ids.is_empty() && globals.tenant.is_none();
    if let Some(tenant) = globals.tenant.as_ref().filter(|_| run_ids.is_empty()) {
        print_diagnostic(format_args!(
            "this export has only the tenant {tenant:?}, which --tenant or RUNLOG_TENANT names"
        ));
    }
    let request = v1::ExportRunsRequest { run_ids, all_tenants };
    let export_call = client
        .call(request, |mut engine, request| async move { engine.export_runs(request).await });
    let mut responses = match export_call.await {
        Err(error) if all_tenants && error.code() == Code::PermissionDenied => {
            return Err(error).context("cannot export every tenant; for one, give --tenant");
        }
        result => result?.map_err(runlog_sdk::Error::from),
    };
    let first_response = responses.try_next().await?.unwrap_or_default();
    if first_response.logs_only {
        print_diagnostic(
            "without the scope `admin`, this has only agents and events, and is no backup",
        );
    }
    let length = Some(first_response.expected_runs).filter(|runs| *runs > 0);
    let bar = create_progress_bar(length, "{human_pos} of {human_len} runs,", "{human_pos} runs")?;
    // On a terminal, the printed lines already show the progress.
    if output.is_terminal() {
        bar.finish_and_clear();
    }
    while let Some(response) = responses.try_next().await.context("the export is not complete")? {
        output.write_text(&response.text)?;
        bar.inc(response.runs);
    }
    Ok(())
}

#[derive(Default, Serialize)]
struct ImportTotals {
    runs: u64,
    present_runs: u64,
    paused_runs: u64,
    resumed_runs: u64,
    agents: u64,
    groups: u64,
    memories: u64,
    schedules: u64,
    skipped_lines: u64,
    problems: u64,
}

impl ImportTotals {
    fn add_response(&mut self, response: &v1::ImportRunsResponse) {
        self.runs += response.runs;
        self.present_runs += response.present_runs;
        self.paused_runs += response.paused_runs;
        self.resumed_runs += response.resumed_runs;
        self.agents += response.agents;
        self.groups += response.groups;
        self.memories += response.memories;
        self.schedules += response.schedules;
        self.skipped_lines += response.skipped_lines;
        self.problems += response.problems.len() as u64;
    }

    fn format_summary(&self) -> String {
        let details = [
            (self.agents, "agents"),
            (self.groups, "groups"),
            (self.memories, "memories"),
            (self.schedules, "schedules (paused)"),
            (self.present_runs, "runs here already"),
            (self.paused_runs, "paused"),
            (self.resumed_runs, "resumed"),
            (self.skipped_lines, "lines skipped"),
            (self.problems, "problems"),
        ];
        let details = details.into_iter().filter(|(count, _)| *count > 0);
        let details: String = details.map(|(count, label)| format!(", {count} {label}")).collect();
        format!("imported {} runs{details}", self.runs)
    }
}

/// Sends `file` in chunks until it ends, a read fails or the receiver is dropped. Blocks.
fn send_chunks(
    mut file: impl Read,
    mut request: v1::ImportRunsRequest,
    requests: &mpsc::Sender<v1::ImportRunsRequest>,
) -> io::Result<()> {
    loop {
        let length = file.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut request.chunk)?;
        request.last = length < CHUNK_BYTES;
        if requests.blocking_send(std::mem::take(&mut request)).is_err() || length < CHUNK_BYTES {
            return Ok(());
        }
    }
}

pub async fn import_runs(
    client: &Client,
    output: &mut Output,
    globals: &GlobalArgs,
    path: &Path,
    resume: bool,
    source_stopped: bool,
) -> Result<ExitCode> {
    let path_context = || path.display().to_string();
    let (file, length): (Box<dyn Read + Send>, _) = match path.to_str() {
        Some("-") => (Box::new(io::stdin()), None),
        _ => {
            let file = File::open(path).with_context(path_context)?;
            let length = file.metadata().with_context(path_context)?.len();
            (Box::new(file), Some(length).filter(|length| *length > 0))
        }
    };
    let bar = create_progress_bar(length, "{bytes} of {total_bytes}, {msg}", "{bytes}, {msg}")?;
    if let Some(tenant) = &globals.tenant {
        print_diagnostic(format_args!(
            "this import takes only the tenant {tenant:?}, which --tenant or RUNLOG_TENANT names"
        ));
    }
    let only_tenant = globals.tenant.clone().unwrap_or_default();
    let first_request =
        v1::ImportRunsRequest { resume, source_stopped, only_tenant, ..Default::default() };
    let (sender, requests) = mpsc::channel(BUFFERED_CHUNK_COUNT);
    let (file, (error_sender, mut error_receiver)) = (bar.wrap_read(file), mpsc::channel(1));
    // A separate thread, since a read of standard input cannot be interrupted.
    std::thread::spawn(move || {
        send_chunks(file, first_request, &sender)
            .or_else(|error| error_sender.try_send(error).map_err(drop))
    });

    let mut totals = ImportTotals::default();
    let import_result = async {
        let mut responses =
            client.engine().import_runs(ReceiverStream::new(requests)).await?.into_inner();
        while let Some(response) = responses.message().await? {
            totals.add_response(&response);
            bar.set_message(format!("{} runs,", totals.runs + totals.present_runs));
            for v1::Problem { tenant, run_id, description } in response.problems {
                bar.suspend(|| {
                    print_diagnostic(to_single_line(&format!("{tenant}/{run_id}: {description}")))
                });
            }
        }
        Ok::<_, runlog_sdk::Error>(())
    };
    let import_result = import_result.await;
    bar.finish_and_clear();
    if let Ok(read_error) = error_receiver.try_recv() {
        return Err(read_error).with_context(path_context);
    }
    if import_result.is_err() && totals.runs > 0 {
        print_diagnostic(format_args!(
            "{}, and stopped. It is safe to import the file again",
            totals.format_summary()
        ));
    }
    import_result.with_context(path_context)?;
    output.write_result(&totals, &totals.format_summary())?;
    if totals.paused_runs > 0 && !resume {
        print_diagnostic("once the source has stopped, import the file again with --resume");
    }
    Ok(if totals.problems == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
