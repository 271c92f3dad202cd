//! Guards that are evaluated in process. They need no worker, and so no extra commit.

use std::collections::BTreeSet;

use regex::{Regex, RegexBuilder};
use runlog_common::{
    cost,
    error::{Error, Result},
};
use runlog_proto::guard::{Action, Finding, GuardCheck};

use super::{AllowlistConfig, Guard, GuardConfig, denylist::Denylist};
use crate::{
    expression::{Expression, Scope},
    text_search::{Spans, find_decoded_spans, merge_spans, replace_spans},
};

/// Estimated worst cases. A regex with `\b` on non-ASCII text runs as an NFA, whose cost per byte
/// also grows with the length of the pattern.
const REGEX_NANOS_PER_BYTE: u64 = 64;
const DENYLIST_NANOS_PER_BYTE: u64 = 48;
const EXPRESSION_NANOS_PER_BYTE: u64 = 64;

pub enum Rule {
    /// By category.
    Patterns(Vec<(String, Regex)>),
    Phrases(Denylist),
    MaxLength(usize),
    Tools(AllowlistConfig, Option<Box<Expression>>),
}

fn compile_pattern(category: &str, source: &str) -> Result<(String, Regex)> {
    let regex = RegexBuilder::new(source).case_insensitive(true).build();
    match regex.map_err(|error| Error::invalid(category, error))? {
        regex if regex.is_match("") => Err(Error::invalid(category, "it matches empty text")),
        regex => Ok((category.into(), regex)),
    }
}

impl Rule {
    pub fn new(config: &GuardConfig) -> Result<Option<Self>> {
        if let Some(patterns) = &config.regex {
            let patterns =
                patterns.iter().map(|(category, source)| compile_pattern(category, source));
            return Ok(Some(Self::Patterns(patterns.collect::<Result<_>>()?)));
        }
        if let Some(phrases) = &config.denylist {
            return Ok(Some(Self::Phrases(Denylist::new(phrases)?)));
        }
        if let Some(allowlist) = &config.tool_allowlist {
            let condition = allowlist.arguments.clone().map(Expression::try_from).transpose();
            let condition = condition.map_err(|error| Error::invalid("arguments", error))?;
            condition.iter().try_for_each(|condition| {
                condition.references().check_variables("arguments", &["tool", "arguments"])
            })?;
            return Ok(Some(Self::Tools(allowlist.clone(), condition.map(Box::new))));
        }
        Ok(config.max_length.map(Self::MaxLength))
    }

    pub fn estimate_nanos_per_byte(&self) -> u64 {
        match self {
            Self::Patterns(patterns) => patterns
                .iter()
                .map(|(_, regex)| REGEX_NANOS_PER_BYTE + regex.as_str().len() as u64)
                .sum(),
            Self::Phrases(_) => DENYLIST_NANOS_PER_BYTE,
            Self::Tools(_, Some(_)) => EXPRESSION_NANOS_PER_BYTE,
            Self::Tools(_, None) | Self::MaxLength(_) => 1,
        }
    }

    pub fn evaluate_check(&self, guard: &Guard, check: &GuardCheck) -> Result<Finding, String> {
        let text = &check.text;
        match self {
            Self::Patterns(patterns) => {
                let matches = patterns.iter().map(|(category, regex)| {
                    let find_spans = |text: &str| {
                        regex.find_iter(text).map(|regex_match| regex_match.range()).collect()
                    };
                    (category.as_str(), find_decoded_spans(text, &find_spans))
                });
                Ok(build_finding(guard, text, matches))
            }
            Self::Phrases(denylist) => {
                let spans = find_decoded_spans(text, &|text| denylist.find_spans(text));
                Ok(build_finding(guard, text, [("denied_phrase", spans)]))
            }
            Self::MaxLength(max_length) if text.chars().nth(*max_length).is_some() => {
                Ok(Finding::new(guard.get_action(), "too_long"))
            }
            Self::MaxLength(_) => Ok(Finding::allow()),
            Self::Tools(allowlist, condition) => {
                check_tool_call(allowlist, condition.as_deref(), check)
            }
        }
    }
}

/// `matches` has the spans of `text` that each category matched.
fn build_finding<'a>(
    guard: &Guard,
    text: &str,
    matches: impl IntoIterator<Item = (&'a str, Spans)>,
) -> Finding {
    let (mut categories, mut all_spans) = (BTreeSet::new(), Spans::new());
    for (category, spans) in matches.into_iter().filter(|(_, spans)| !spans.is_empty()) {
        categories.insert(category.to_owned());
        all_spans.extend(spans);
    }
    if categories.is_empty() {
        return Finding::allow();
    }
    let action = guard.get_action();
    let text = (action == Action::Redact)
        .then(|| replace_spans(text, &merge_spans(all_spans), guard.get_replacement()));
    Finding { action, categories, text, ..Finding::default() }
}

fn check_tool_call(
    allowlist: &AllowlistConfig,
    condition: Option<&Expression>,
    check: &GuardCheck,
) -> Result<Finding, String> {
    let tool = check.tool.clone().unwrap_or_default();
    if allowlist.escalate.contains(&tool) {
        return Ok(Finding::new(Action::Approve, "tool_needs_approval"));
    }
    if !allowlist.allowed.contains(&tool) {
        return Ok(Finding::new(Action::Block, "tool_not_allowed"));
    }
    let Some(condition) = condition else { return Ok(Finding::allow()) };
    let arguments =
        cost::decode_text(&check.text).map_err(|cause| format!("ExpressionError: {cause}"))?;
    let scope = Scope::from_iter([("tool".into(), tool.into()), ("arguments".into(), arguments)]);
    Ok(
        match condition
            .evaluate_bool(&scope)
            .map_err(|error| format!("ExpressionError: {error}"))?
        {
            true => Finding::allow(),
            false => Finding::new(Action::Block, "tool_arguments_rejected"),
        },
    )
}
