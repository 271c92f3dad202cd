//! Guards: checks on the input and output of models and tools. This module evaluates each kind of
//! guard on one text. The kernel decides when guards run and acts on their findings.

mod analysis;
mod config;
mod denylist;
pub mod judge;
mod rules;
#[cfg(test)]
mod tests;

use std::sync::{Arc, LazyLock};

pub use analysis::{Analysis, AnalysisRequest, Content, Subject, TextDigest, digest_text};
pub use config::{AllowlistConfig, GuardConfig, JudgeConfig, OnError};
use quick_cache::sync::Cache;
use rules::Rule;
use runlog_common::{
    bounds::seconds_to_millis,
    error::{Error, Result},
    names,
};
use runlog_proto::{
    Json,
    guard::{Action, Finding, GuardCheck, Mode, Stage},
    ids,
};

const MAX_GUARDS: usize = 32;
const MAX_CATEGORIES: usize = 32;
const WORKER_TIMEOUT_S: f64 = 10.0;
const JUDGE_TIMEOUT_S: f64 = 60.0;

/// Compiled guards, keyed by their configuration as JSON. Every definition includes the configured
/// guards, and recompiling them for each would block a commit shard.
static GUARD_CACHE: LazyLock<Cache<String, Arc<Guard>>> =
    LazyLock::new(|| Cache::new(8 * MAX_GUARDS));

pub struct Guard {
    pub config: GuardConfig,
    pub version: String,
    /// A hash of the settings that affect its verdicts. Guards with equal fingerprints are equal.
    pub fingerprint: u64,
    /// `None` for a guard that needs a judge or a worker.
    rule: Option<Rule>,
}

impl PartialEq for Guard {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

/// Validates and compiles `configs`.
pub fn compile_guards(configs: &[GuardConfig]) -> Result<Vec<Arc<Guard>>> {
    if configs.len() > MAX_GUARDS {
        return Err(Error::invalid("guards", format_args!("there may be at most {MAX_GUARDS}")));
    }
    let compile_guard = |(index, config): (usize, &GuardConfig)| {
        let path = format!("guards[{index}] ({:?})", config.name);
        if configs[..index].iter().any(|previous_config| previous_config.name == config.name) {
            return Err(Error::invalid(&path, "an earlier guard has this name"));
        }
        Guard::compile(config).map_err(|error| Error::invalid(&path, error))
    };
    configs.iter().enumerate().map(compile_guard).collect()
}

fn validate_config(config: &GuardConfig) -> Result<()> {
    let GuardConfig { action, stages, llm_judge, .. } = config;
    let (has_patterns, has_allowlist) =
        (config.regex.is_some() || config.denylist.is_some(), config.tool_allowlist.is_some());
    let kinds = [
        config.regex.is_some(),
        config.denylist.is_some(),
        config.max_length.is_some(),
        has_allowlist,
        llm_judge.is_some(),
        config.worker,
    ];
    let is_redacting = *action == Some(Action::Redact);
    let checks = [
        (
            kinds.iter().filter(|is_set| **is_set).count() != 1,
            "give one of `regex`, `denylist`, `max_length`, `tool_allowlist`, `llm_judge` and `worker`",
        ),
        (is_redacting && !has_patterns, "only `regex` and `denylist` can have the action `redact`"),
        (
            action.is_some() && (has_allowlist || config.worker),
            "this kind chooses its own `action`",
        ),
        (config.replacement.is_some() && !is_redacting, "`replacement` needs `action: redact`"),
        (config.tenants_may_serve && !config.worker, "`tenants_may_serve` needs `worker: true`"),
        (config.regex.as_ref().is_some_and(|patterns| patterns.is_empty()), "`regex` is empty"),
        (stages.as_ref().is_some_and(Vec::is_empty), "`stages` is empty"),
        (
            has_allowlist && stages.iter().flatten().any(|stage| *stage != Stage::ToolCall),
            "`tool_allowlist` has only the stage `tool_call`",
        ),
        (llm_judge.as_ref().is_some_and(|judge| judge.policies.is_empty()), "`policies` is empty"),
    ];
    if let Some((_, message)) = checks.into_iter().find(|(is_violated, _)| *is_violated) {
        return Err(Error::Invalid(message.into()));
    }
    llm_judge.iter().try_for_each(|judge| names::split_model(&judge.model).map(drop))?;
    config.tenants.iter().flatten().try_for_each(|tenant| names::check_name("tenants", tenant))?;
    config.version.iter().try_for_each(|version| names::check_name("version", version))?;
    names::check_name("name", &config.name)
}

impl Guard {
    pub fn compile(config: &GuardConfig) -> Result<Arc<Self>> {
        let key = serde_json::json!(config).to_string();
        GUARD_CACHE.get_or_insert_with(&key, || Self::new(config.clone()).map(Arc::new))
    }

    fn new(config: GuardConfig) -> Result<Self> {
        validate_config(&config)?;
        let mut version = config.version.clone().unwrap_or_else(|| "1".into());
        if let Some(judge) = &config.llm_judge {
            version += &ids::stable_id("-", &[&serde_json::json!(judge.policies).to_string()], 8);
        }
        let settings = GuardConfig { tenants: None, timeout_s: None, ..config.clone() };
        let digest = digest_text(&serde_json::json!(settings).to_string());
        let fingerprint = u64::from_be_bytes(digest.as_chunks().0[0]);
        Ok(Self { rule: Rule::new(&config)?, version, fingerprint, config })
    }

    pub fn applies_to_stage(&self, stage: Stage) -> bool {
        match &self.config.stages {
            Some(stages) => stages.contains(&stage),
            None => self.config.tool_allowlist.is_none() || stage == Stage::ToolCall,
        }
    }

    pub fn is_enforced(&self) -> bool {
        self.config.mode == Mode::Enforce
    }

    pub fn get_judge_config(&self) -> Option<&JudgeConfig> {
        self.config.llm_judge.as_ref()
    }

    pub fn get_action(&self) -> Action {
        self.config.action.unwrap_or(Action::Block)
    }

    pub fn get_replacement(&self) -> &str {
        self.config.replacement.as_deref().unwrap_or("[REDACTED]")
    }

    fn estimate_nanos_per_byte(&self) -> u64 {
        self.rule.as_ref().map_or(1, Rule::estimate_nanos_per_byte)
    }

    pub fn get_timeout_ms(&self) -> u64 {
        let default_timeout_s = if self.config.worker { WORKER_TIMEOUT_S } else { JUDGE_TIMEOUT_S };
        seconds_to_millis(self.config.timeout_s.unwrap_or(default_timeout_s))
    }

    /// Evaluates `check` locally. Returns `None` if a judge or a worker is needed.
    pub fn evaluate_check(&self, check: &GuardCheck) -> Option<Result<Finding, String>> {
        match &self.rule {
            Some(rule) => Some(rule.evaluate_check(self, check)),
            None => self.check_size(check).err().map(Err),
        }
    }

    /// Oversized text is an error and is never truncated, since the truncated part would go
    /// unchecked.
    fn check_size(&self, check: &GuardCheck) -> Result<(), String> {
        /// Leaves capacity in a task for escapes and the surrounding prompt.
        const MAX_BYTES: usize = 512 << 10;
        let max_chars = self.get_judge_config().map_or(MAX_BYTES, judge::get_max_chars);
        match (check.text.len(), check.text.chars().count()) {
            (byte_count, _) if byte_count > MAX_BYTES => {
                Err(format!("TooLong: {byte_count} bytes is over the limit of {MAX_BYTES}"))
            }
            (_, char_count) if char_count > max_chars => {
                Err(format!("TooLong: {char_count} characters is over max_chars of {max_chars}"))
            }
            _ => Ok(()),
        }
    }

    /// The finding to use when the guard fails.
    pub fn get_error_finding(&self) -> Finding {
        match self.config.on_error {
            OnError::Closed => Finding::new(Action::Block, "guard_error"),
            OnError::Open => Finding::allow(),
        }
    }

    /// Parses a worker's result. An error does not quote `value`, since it may contain the checked
    /// text.
    pub fn parse_worker_result(&self, value: &Json) -> Result<Finding, String> {
        let finding = match value.decode() {
            Ok(true) => Finding::allow(),
            Ok(false) => Finding::new(Action::Block, &self.config.name),
            Err(_) => value.decode().map_err(|_| "not a boolean, or a finding with an `action`")?,
        };
        if finding.action == Action::Redact && finding.text.is_none() {
            return Err("`redact` needs the `text` to use instead".into());
        }
        let list_names = || finding.categories.iter().chain(finding.scores.keys());
        if finding.categories.len().max(finding.scores.len()) > MAX_CATEGORIES
            || list_names().any(|name| names::check_label("", name).is_err())
        {
            return Err(format!("it may have {MAX_CATEGORIES} categories, each a short name"));
        }
        Ok(finding)
    }
}
