//! `runlog repair`.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use runlog_common::kv::StoreError;
use runlog_config::Config;
use runlog_engine::{
    Engine, Environment, ExecutionScope,
    transfer::repair::{Loss, Repair, SavedCounts},
};
use runlog_sdk::shutdown_signal;
use runlog_store::{SalvageReport, SalvageScope};
use serde_json::json;
use tokio::{runtime::Runtime, task::block_in_place};

use super::{
    INTERRUPTED_EXIT_CODE,
    args::GlobalArgs,
    output::{Output, ignore_closed_stdout, print_diagnostic, to_single_line},
};

/// Exits 1 if anything is known to be missing from the new directory.
pub fn repair_store(globals: &GlobalArgs, target: &Path) -> Result<ExitCode> {
    let (source, config) = (globals.require_data_directory("repair")?, globals.load_config()?);
    ensure!(
        runlog_store::is_data_directory(&source),
        "{} has none of the files of a data directory",
        source.display()
    );
    let parent = check_target(&source, target)?;
    // On the file system of `target`, so that one atomic rename publishes the complete directory.
    let temp_directory = tempfile::Builder::new().prefix("runlog-repair-").tempdir_in(&parent);
    let temp_directory = temp_directory.with_context(|| parent.display().to_string())?;
    let repaired_path = temp_directory.path().join("repaired");
    let copy_future = async {
        tokio::select! {
            biased;
            () = shutdown_signal()? => Ok(None),
            copy_result = copy_intact_data(&source, temp_directory.path(), &repaired_path, &config) => copy_result.map(Some),
        }
    };
    // Dropping this runtime drops the engines' tasks, which closes the stores before they are moved.
    let copy_result = block_in_place(|| Runtime::new()?.block_on(copy_future))?;
    let Some((report, counts, losses)) = copy_result else {
        return Ok(INTERRUPTED_EXIT_CODE.into());
    };
    fs::rename(&repaired_path, target)
        .and_then(|()| File::open(&parent)?.sync_all())
        .with_context(|| target.display().to_string())?;

    ignore_closed_stdout(print_report(&mut Output::new(globals.json), &report, &counts, &losses))?;
    if counts.paused_runs > 0 {
        print_diagnostic(format_args!(
            "open runs are paused. To resume them: runlog export --data {0} > runs.jsonl && \
             runlog import runs.jsonl --data {0} --resume",
            target.display()
        ));
    }
    let is_complete = report.is_complete && losses.is_empty();
    Ok(if is_complete { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns the parent of `target`, which must be outside `source`.
fn check_target(source: &Path, target: &Path) -> Result<PathBuf> {
    let path = target.display();
    match fs::symlink_metadata(target) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => return Err(error).context(path.to_string()),
        Ok(_) => bail!("--to: {path} already exists: name a new directory"),
    }
    let parent = std::path::absolute(target)?.parent().unwrap_or(target).canonicalize();
    let parent = parent.with_context(|| format!("--to: the parent directory of {path}"))?;
    ensure!(
        !parent.starts_with(source.canonicalize()?),
        "--to: {path} is inside the data directory {}",
        source.display()
    );
    Ok(parent)
}

async fn copy_intact_data(
    source: &Path,
    temp_directory: &Path,
    target: &Path,
    config: &Arc<Config>,
) -> Result<(SalvageReport, SavedCounts, Vec<Loss>)> {
    // These engines execute no run.
    let open_engine = async |directory: &Path| {
        let store = runlog_store::open_embedded(directory)?;
        anyhow::Ok(
            Engine::open(
                store,
                config.clone(),
                ExecutionScope::Awaited,
                Environment::default(),
                None,
            )
            .await?,
        )
    };
    let salvage = async |name, scope| {
        let copy_path = temp_directory.join(name);
        match runlog_store::salvage_embedded(source, &copy_path, scope) {
            Err(StoreError::Locked) => {
                bail!("another runlog process holds {}: stop it first", source.display())
            }
            report => Ok((report?, open_engine(&copy_path).await?)),
        }
    };
    let (report, latest_engine) = salvage("latest", SalvageScope::AllCommits).await?;
    let mut repair = Repair::new(open_engine(target).await?);
    let failed_roots = repair.copy_all(&latest_engine).await?;
    // A log with a gap cannot be imported, but its state before the missing commit can.
    if !failed_roots.is_empty() {
        let (_, earlier_engine) = salvage("earlier", SalvageScope::BeforeFirstGap).await?;
        repair.copy_trees(&earlier_engine, failed_roots).await?;
    }
    let (counts, losses) = repair.finish().await?;
    Ok((report, counts, losses))
}

fn print_report(
    output: &mut Output,
    report: &SalvageReport,
    counts: &SavedCounts,
    losses: &[Loss],
) -> Result<()> {
    for (path, cause) in &report.damaged_files {
        let file = path.display().to_string();
        output.write_json_or_text(
            &json!({"file": file, "cause": cause}),
            &to_single_line(&format!("{file}: {cause}")),
        )?;
    }
    for loss in losses {
        let Loss { tenant, run_id, saved_events, cause } = loss;
        let text = match saved_events {
            _ if run_id.is_empty() => {
                format!("{tenant}: an agent, group or memory is lost: {cause}")
            }
            0 => format!("{tenant}/{run_id}: not saved: {cause}"),
            _ => format!("{tenant}/{run_id}: saved with {saved_events} events: {cause}"),
        };
        output.write_json_or_text(loss, &to_single_line(&text))?;
    }
    let SavedCounts { runs, paused_runs, agents, groups, memories } = counts;
    let (missing_commits, is_complete) = (report.missing_commit_count, report.is_complete);
    let summary = match missing_commits {
        _ if is_complete => "no commit is known to be missing".into(),
        0 => "rows or commits may be missing".into(),
        _ => format!("{missing_commits} commits are missing or incomplete"),
    };
    let text = format!(
        "saved {runs} runs ({paused_runs} paused), {agents} agents, {groups} groups, \
         {memories} memories; {summary}"
    );
    let totals = json!({
        "saved": counts, "missing_commits": missing_commits,
        "complete": is_complete && losses.is_empty(),
    });
    output.write_json_or_text(&totals, &text).and_then(|()| output.flush())
}
