//! The rule that selects the calls of a tool which need approval.

use std::{fmt, sync::Arc};

use runlog_common::{
    cost::decode_text,
    error::{Error, Result},
};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use crate::expression::{Expression, Scope};

/// Whether calls need approval, or CEL over `arguments`, `user` and `meta` that decides for each.
#[derive(Clone, Debug, JsonSchema)]
#[serde(untagged)]
pub enum ApprovalRule {
    Constant(bool),
    Condition(#[schemars(with = "Expression")] Arc<ApprovalCondition>),
}

impl ApprovalRule {
    pub fn is_always_required(&self) -> bool {
        matches!(self, Self::Constant(true))
    }

    pub fn get_condition(&self) -> Option<&Arc<ApprovalCondition>> {
        if let Self::Condition(condition) = self { Some(condition) } else { None }
    }
}

/// An untagged enum would replace the expression's error with a generic one.
impl<'de> Deserialize<'de> for ApprovalRule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::Bool(is_required) => Ok(Self::Constant(is_required)),
            Value::String(source) => ApprovalCondition::compile("requires_approval", &source)
                .map(|condition| Self::Condition(condition.into()))
                .map_err(de::Error::custom),
            _ => Err(de::Error::custom("expected true, false or an expression")),
        }
    }
}

#[derive(Debug)]
pub struct ApprovalCondition(Expression);

impl fmt::Display for ApprovalCondition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl ApprovalCondition {
    /// `field` names the setting in an error.
    pub fn compile(field: &str, source: &str) -> Result<Self> {
        let expression = Expression::try_from(source.to_owned())
            .map_err(|error| Error::invalid(field, error))?;
        expression.references().check_variables(field, &["arguments", "user", "meta"])?;
        Ok(Self(expression))
    }

    /// Why a call needs approval, if it does. `arguments` and `meta` are JSON.
    pub fn find_approval_reason(&self, arguments: &str, user: &str, meta: &str) -> Option<String> {
        match self.evaluate(arguments, user, meta) {
            Ok(false) => None,
            Ok(true) => Some(format!("this tool requires approval if `{}`", self.0)),
            Err(error) => Some(format!("this tool's approval condition failed: {error}")),
        }
    }

    fn evaluate(&self, arguments: &str, user: &str, meta: &str) -> Result<bool, String> {
        let meta = if meta.is_empty() { "{}" } else { meta };
        self.0.evaluate_bool(&Scope::from_iter([
            ("arguments".into(), decode_text(arguments)?),
            ("user".into(), Value::from(user)),
            ("meta".into(), decode_text(meta)?),
        ]))
    }
}
