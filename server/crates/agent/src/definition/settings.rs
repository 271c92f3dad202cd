//! The settings for tool and validator calls: the declaration with the configuration's overrides.

use std::sync::Arc;

use runlog_common::{
    bounds::seconds_to_millis,
    error::{Error, Result},
    names,
};
use runlog_config::{
    Delivery, ToolConfig, ValidatorConfig, approval::ApprovalCondition, json_schema::Schema,
};
use runlog_proto::{Json, catalog::StepOptions, ids::ALGORITHM_PREFIX, model::ToolSpec, v1};
use serde::{Deserialize, Serialize};

const DEFAULT_LEASE_TTL_MS: u64 = 15_000;
const LEASE_TTL_RANGE_MS: std::ops::RangeInclusive<u64> = 100..=86_400_000;
const DEFAULT_TIMEOUT_MS: u64 = 600_000;
const DEFAULT_TOOL_ATTEMPTS: u32 = 3;
const BUILT_IN_PREFIX: &str = "server.";
const MAX_DECLARATION_BYTES: usize = 64 << 10;

/// Built-in executors use a separate queue prefix, so that no worker can shadow one.
pub(super) fn format_queue(is_built_in: bool, kind: &str, name: &str) -> String {
    [if is_built_in { BUILT_IN_PREFIX } else { "" }, kind, "/", name].concat()
}

/// Splits `queue` into whether it is built in, its kind, and its name.
pub fn split_queue(queue: &str) -> (bool, &str, &str) {
    let built_in_suffix = queue.strip_prefix(BUILT_IN_PREFIX);
    let (kind, name) = built_in_suffix.unwrap_or(queue).split_once('/').unwrap_or_default();
    (built_in_suffix.is_some(), kind, name)
}

pub fn format_tool_queue(is_built_in: bool, name: &str) -> String {
    format_queue(is_built_in, "tool", name)
}

pub fn format_model_queue(is_built_in: bool, provider: &str) -> String {
    format_queue(is_built_in, "model", provider)
}

pub fn format_validator_queue(is_built_in: bool, name: &str) -> String {
    format_queue(is_built_in, "validator", name)
}

pub fn format_guard_queue(name: &str) -> String {
    format_queue(false, "guard", name)
}

pub fn format_group_queue(name: &str) -> String {
    format_queue(false, "group", name)
}

/// Clamps `declared_ttl_ms` to the allowed range. Zero selects the default.
pub fn resolve_lease_ttl_ms(declared_ttl_ms: u64) -> u64 {
    match declared_ttl_ms {
        0 => DEFAULT_LEASE_TTL_MS,
        ttl => ttl.clamp(*LEASE_TTL_RANGE_MS.start(), *LEASE_TTL_RANGE_MS.end()),
    }
}

/// Zero selects the default.
pub fn resolve_timeout_ms(declared_timeout_ms: u64) -> u64 {
    if declared_timeout_ms == 0 { DEFAULT_TIMEOUT_MS } else { declared_timeout_ms }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolSettings {
    pub spec: ToolSpec,
    pub queue: String,
    pub at_least_once: bool,
    pub requires_approval: bool,
    pub approval_expiry_ms: Option<u64>,
    pub timeout_ms: u64,
    pub lease_ttl_ms: u64,
    pub max_attempts: u32,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sequential: bool,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub order_group: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub approval_condition: String,
}

impl ToolSettings {
    pub fn from_declaration(tool: &v1::ToolDeclaration, is_built_in: bool) -> Result<Self> {
        names::check_name("tool name", &tool.name)?;
        let format_field = |field| format!("{field} of tool {:?}", tool.name);
        names::check_label(&format_field("order_group"), &tool.order_group)?;
        let parameters = match tool.parameters.as_str() {
            "" => ToolSpec::any_object(),
            text => Json::parse_object(text)
                .map_err(|error| Error::invalid(&format_field("parameters"), error))?,
        };
        let spec =
            ToolSpec { name: tool.name.clone(), description: tool.description.clone(), parameters };
        let settings = Self {
            spec,
            queue: format_tool_queue(is_built_in, &tool.name),
            at_least_once: tool.delivery() == v1::Delivery::AtLeastOnce,
            requires_approval: tool.requires_approval,
            approval_expiry_ms: None,
            timeout_ms: resolve_timeout_ms(tool.timeout_ms),
            lease_ttl_ms: resolve_lease_ttl_ms(tool.lease_ttl_ms),
            max_attempts: match tool.max_attempts {
                0 => DEFAULT_TOOL_ATTEMPTS,
                attempt_count => attempt_count,
            },
            sequential: tool.sequential,
            order_group: tool.order_group.clone(),
            approval_condition: tool.approval_condition.clone(),
        };
        names::check_length(
            &format_field("declaration"),
            &settings.to_json(),
            MAX_DECLARATION_BYTES,
        )?;
        settings.compile_schema()?;
        settings.compile_approval_condition()?;
        Ok(settings)
    }

    /// For an inline step of the external algorithm of `agent`, whose group serves it.
    pub fn from_step(agent: &str, name: &str, options: StepOptions) -> Self {
        Self {
            spec: ToolSpec {
                name: name.into(),
                description: String::new(),
                parameters: Json::null(),
            },
            queue: format_group_queue(&[ALGORITHM_PREFIX, agent].concat()),
            at_least_once: options.at_least_once,
            requires_approval: options.requires_approval,
            approval_expiry_ms: None,
            timeout_ms: resolve_timeout_ms(options.timeout_ms),
            lease_ttl_ms: DEFAULT_LEASE_TTL_MS,
            max_attempts: match options.max_attempts {
                0 => DEFAULT_TOOL_ATTEMPTS,
                attempt_count => attempt_count,
            },
            sequential: false,
            order_group: String::new(),
            approval_condition: String::new(),
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("tool settings are always serializable")
    }

    /// Applies the overrides in `policy`, which take precedence over the declaration.
    pub fn with_overrides(mut self, policy: Option<&ToolConfig>) -> Self {
        let Some(policy) = policy else { return self };
        if let Some(description) = &policy.description {
            self.spec.description.clone_from(description);
        }
        if let Some(parameters) = &policy.parameters {
            self.spec.parameters = parameters.clone().into();
        }
        if let Some(rule) = &policy.requires_approval {
            self.requires_approval = rule.is_always_required();
            self.approval_condition =
                rule.get_condition().map(ToString::to_string).unwrap_or_default();
        }
        let at_least_once =
            policy.delivery.as_ref().map(|delivery| matches!(delivery, Delivery::AtLeastOnce));
        Self {
            at_least_once: at_least_once.unwrap_or(self.at_least_once),
            sequential: policy.sequential.unwrap_or(self.sequential),
            approval_expiry_ms: policy.approval_expiry_s.map(seconds_to_millis),
            timeout_ms: policy.timeout_s.map_or(self.timeout_ms, seconds_to_millis),
            lease_ttl_ms: resolve_lease_ttl_ms(
                policy.lease_ttl_s.map_or(self.lease_ttl_ms, seconds_to_millis),
            ),
            max_attempts: policy.max_attempts.unwrap_or(self.max_attempts),
            ..self
        }
    }

    /// Returns `None` if the tool has no condition.
    pub fn compile_approval_condition(&self) -> Result<Option<ApprovalCondition>> {
        let compile_source = |source| {
            let field = format!("approval_condition of tool {:?}", self.spec.name);
            ApprovalCondition::compile(&field, source)
        };
        names::to_non_empty(&self.approval_condition).map(compile_source).transpose()
    }

    pub fn compile_schema(&self) -> Result<Schema> {
        let to_invalid_error = |error: &dyn std::fmt::Display| {
            Error::invalid(&format!("parameters of tool {:?}", self.spec.name), error)
        };
        let schema = self.spec.parameters.decode().map_err(|error| to_invalid_error(&error))?;
        Schema::compile(&schema).map_err(|error| to_invalid_error(&error))
    }
}

/// The settings of a tool that restrict its calls, and that can be tightened for an open run.
#[derive(Clone, Debug, Default)]
pub struct ToolRules {
    pub requires_approval: bool,
    /// The configured condition, which applies in addition to the one in a run's definition.
    pub approval_condition: Option<Arc<ApprovalCondition>>,
    pub at_most_once: bool,
    pub approval_expiry_ms: Option<u64>,
}

impl ToolRules {
    /// Combines each rule with the one in `settings`, keeping the stricter.
    pub fn merge_stricter(self, settings: &ToolSettings) -> Self {
        let expiries = [self.approval_expiry_ms, settings.approval_expiry_ms];
        Self {
            requires_approval: self.requires_approval || settings.requires_approval,
            approval_condition: self.approval_condition,
            at_most_once: self.at_most_once || !settings.at_least_once,
            approval_expiry_ms: expiries.into_iter().flatten().min(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ValidatorSettings {
    pub queue: String,
    pub timeout_ms: u64,
    pub lease_ttl_ms: u64,
    pub max_attempts: u32,
}

impl ValidatorSettings {
    pub fn from_declaration(validator: &v1::ValidatorDeclaration, is_built_in: bool) -> Self {
        let v1::ValidatorDeclaration { timeout_ms, max_attempts, .. } = *validator;
        Self {
            queue: format_validator_queue(is_built_in, &validator.name),
            timeout_ms: resolve_timeout_ms(timeout_ms),
            lease_ttl_ms: resolve_lease_ttl_ms(validator.lease_ttl_ms),
            max_attempts: if max_attempts == 0 { DEFAULT_TOOL_ATTEMPTS } else { max_attempts },
        }
    }

    /// Applies the overrides in `policy`, which take precedence over the declaration.
    pub fn with_overrides(self, policy: Option<&ValidatorConfig>) -> Self {
        let Some(policy) = policy else { return self };
        Self {
            timeout_ms: policy.timeout_s.map_or(self.timeout_ms, seconds_to_millis),
            lease_ttl_ms: resolve_lease_ttl_ms(
                policy.lease_ttl_s.map_or(self.lease_ttl_ms, seconds_to_millis),
            ),
            max_attempts: policy.max_attempts.unwrap_or(self.max_attempts),
            ..self
        }
    }
}
