//! Run outcomes, budgets and spend.

use std::{fmt, ops, str::FromStr};

use serde::{Deserialize, Serialize, de::IntoDeserializer};

use crate::{Json, Money};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutcomeKind {
    Success,
    NoSolution,
    InvalidInput,
    Blocked,
    Failed,
    Timeout,
    BudgetExceeded,
    Cancelled,
}

impl OutcomeKind {
    /// Whether only the engine may end a run this way.
    pub fn is_engines(self) -> bool {
        matches!(self, Self::Timeout | Self::BudgetExceeded | Self::Cancelled)
    }
}

impl fmt::Display for OutcomeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for OutcomeKind {
    type Err = serde::de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(text.into_deserializer())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub kind: OutcomeKind,
    #[serde(default)]
    pub value: Json,
    #[serde(default)]
    pub reason: Option<String>,
}

impl Outcome {
    pub fn success(value: impl Into<Json>) -> Self {
        Self { kind: OutcomeKind::Success, value: value.into(), reason: None }
    }

    /// An outcome that has a reason and no value.
    pub fn because(kind: OutcomeKind, reason: impl Into<String>) -> Self {
        Self { kind, value: Json::null(), reason: Some(reason.into()) }
    }

    /// The error type of a `failed` or `blocked` outcome. A reason has the form `Type: message`,
    /// after the paths of any nodes and children that passed the failure on.
    pub fn find_error_type(&self) -> Option<&str> {
        const MAX_TYPE_BYTES: usize = 128;
        let is_error = matches!(self.kind, OutcomeKind::Failed | OutcomeKind::Blocked);
        let (prefixes, _) = self.reason.as_deref().filter(|_| is_error)?.rsplit_once(": ")?;
        prefixes.split(": ").find(|prefix| {
            prefix.len() <= MAX_TYPE_BYTES
                && prefix.starts_with(|c: char| c.is_ascii_uppercase())
                && prefix.chars().all(|c| c.is_ascii_alphanumeric() || "._".contains(c))
        })
    }
}

/// Limits for a run and all its descendants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    /// Model replies and tool results.
    pub max_steps: Option<u64>,
    pub max_tokens: Option<u64>,
    pub max_cost: Option<Money>,
    /// Seconds from the start of the run.
    pub deadline_s: Option<f64>,
    /// What the run does when its steps, tokens or cost are exhausted. The default is `end`.
    // A budget is also stored positionally, so only its last field may be skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_exhausted: Option<OnExhausted>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnExhausted {
    /// The run ends as `budget_exceeded`.
    End,
    /// The run is paused until its budget is raised.
    Pause,
}

impl Budget {
    pub fn pauses_when_exhausted(&self) -> bool {
        self.on_exhausted == Some(OnExhausted::Pause)
    }

    /// Returns the minimum of `self` and `other` for each limit.
    pub fn within(self, other: Self) -> Self {
        fn min_limit<T: PartialOrd + Copy>(a: Option<T>, b: Option<T>) -> Option<T> {
            a.filter(|a| b.is_none_or(|b| *a < b)).or(b)
        }
        Self {
            max_steps: min_limit(self.max_steps, other.max_steps),
            max_tokens: min_limit(self.max_tokens, other.max_tokens),
            max_cost: min_limit(self.max_cost, other.max_cost),
            deadline_s: min_limit(self.deadline_s, other.deadline_s),
            on_exhausted: self.on_exhausted.or(other.on_exhausted),
        }
    }

    /// Returns this budget, with each unset limit taken from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            max_steps: self.max_steps.or(other.max_steps),
            max_tokens: self.max_tokens.or(other.max_tokens),
            max_cost: self.max_cost.or(other.max_cost),
            deadline_s: self.deadline_s.or(other.deadline_s),
            on_exhausted: self.on_exhausted.or(other.on_exhausted),
        }
    }
}

/// An amount of spend. Its arithmetic saturates, because workers report the values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    pub steps: u64,
    pub tokens: u64,
    pub cost: Money,
}

impl Ledger {
    pub const STEP: Self = Self { steps: 1, tokens: 0, cost: Money { nanos: 0 } };

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            steps: operation(self.steps, other.steps),
            tokens: operation(self.tokens, other.tokens),
            cost: Money { nanos: operation(self.cost.nanos, other.cost.nanos) },
        }
    }
}

impl ops::Add for Ledger {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl ops::Sub for Ledger {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_error_type_skips_paths_and_messages() {
        for (reason, expected) in [
            ("AuthError: 401: Unauthorized: wrong key", Some("AuthError")),
            ("node Fetch: the child ended failed: Timeout: no reply", Some("Timeout")),
            ("ValueError: ", Some("ValueError")),
            ("the reply is not JSON: Expected", None),
            ("Stopped", None),
        ] {
            let outcome = Outcome::because(OutcomeKind::Failed, reason);
            assert_eq!(outcome.find_error_type(), expected, "{reason}");
        }
        assert_eq!(Outcome::because(OutcomeKind::Cancelled, "Ann: stop").find_error_type(), None);
    }
}
