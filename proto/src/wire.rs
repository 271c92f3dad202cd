//! Conversions between the catalog's types and their protobuf forms.

use crate::{
    InvalidMoney, Json, JsonError, Money,
    catalog::{Budget, Ledger, OnExhausted, Outcome, Payload},
    v1,
};

#[derive(Debug, thiserror::Error)]
pub enum InvalidOutcome {
    #[error("kind: {0}")]
    Kind(#[from] serde::de::value::Error),
    #[error("value: {0}")]
    Value(#[from] JsonError),
}

impl v1::Event {
    /// The typed data. Fetch a claimed event's data first.
    pub fn payload(&self) -> Result<Payload, serde_json::Error> {
        Payload::decode(&self.r#type, &self.data)
    }
}

impl From<Budget> for v1::Budget {
    fn from(Budget { max_steps, max_tokens, max_cost, deadline_s, on_exhausted }: Budget) -> Self {
        let on_exhausted = match on_exhausted {
            None => v1::OnExhausted::Unspecified,
            Some(OnExhausted::End) => v1::OnExhausted::End,
            Some(OnExhausted::Pause) => v1::OnExhausted::Pause,
        };
        let max_cost = max_cost.map(Money::dollars);
        Self { max_steps, max_tokens, max_cost, deadline_s, on_exhausted: on_exhausted.into() }
    }
}

impl TryFrom<v1::Budget> for Budget {
    type Error = InvalidMoney;

    fn try_from(budget: v1::Budget) -> Result<Self, InvalidMoney> {
        let on_exhausted = match budget.on_exhausted() {
            v1::OnExhausted::Unspecified => None,
            v1::OnExhausted::End => Some(OnExhausted::End),
            v1::OnExhausted::Pause => Some(OnExhausted::Pause),
        };
        let v1::Budget { max_steps, max_tokens, max_cost, deadline_s, .. } = budget;
        let max_cost = max_cost.map(Money::from_dollars).transpose()?;
        Ok(Self { max_steps, max_tokens, max_cost, deadline_s, on_exhausted })
    }
}

impl From<Ledger> for v1::Ledger {
    fn from(Ledger { steps, tokens, cost }: Ledger) -> Self {
        Self { steps, tokens, cost: cost.dollars() }
    }
}

impl From<Outcome> for v1::Outcome {
    fn from(Outcome { kind, value, reason }: Outcome) -> Self {
        Self { kind: kind.to_string(), value: value.as_str().into(), reason }
    }
}

impl TryFrom<v1::Outcome> for Outcome {
    type Error = InvalidOutcome;

    fn try_from(v1::Outcome { kind, value, reason }: v1::Outcome) -> Result<Self, InvalidOutcome> {
        let value = if value.is_empty() { Json::null() } else { Json::parse(&value)? };
        Ok(Self { kind: kind.parse()?, value, reason })
    }
}
