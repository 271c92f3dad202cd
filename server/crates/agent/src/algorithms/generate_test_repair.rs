//! `generate_test_repair`: a validator checks each candidate.

use runlog_common::error::Result;
use runlog_proto::{
    Json,
    catalog::{Payload, ValidateRequested, Verdict},
};
use serde::Serialize;

use crate::{
    Algorithm, Context, EventRef, Requirements,
    runtime::{
        calls,
        refine::{Judge, refining_parameters},
    },
};

refining_parameters! {
    /// Generates a candidate, and retries with a validator's feedback until the validator accepts
    /// one.
    pub struct GenerateTestRepair {
        /// A validator defined in runlog.yaml or by a worker. The default is `default`.
        validator: Option<String>,
    }
}

impl GenerateTestRepair {
    fn get_validator_name(&self) -> &str {
        self.validator.as_deref().unwrap_or("default")
    }
}

impl Algorithm for GenerateTestRepair {
    fn get_requirements(&self) -> Requirements<'_> {
        Requirements {
            uses_model: true,
            validators: vec![self.get_validator_name()],
            prompts: vec![&self.system],
            ..Requirements::default()
        }
    }

    fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        self.build_refinement().reduce(cx, event)
    }
}

impl Judge for GenerateTestRepair {
    fn request_verdict(&self, cx: &mut Context, candidate: &str, iteration: u32) -> Result<()> {
        #[derive(Serialize)]
        struct Attempt {
            task: Json,
            iteration: u32,
        }
        let context = calls::encode_value(&Attempt { task: cx.read_input()?, iteration })?;
        cx.emit_event(Payload::ValidateRequested(ValidateRequested {
            candidate: candidate.into(),
            validator: self.get_validator_name().into(),
            context,
        }));
        Ok(())
    }

    fn extract_verdict(&self, event: &Payload) -> Option<Verdict> {
        let Payload::ValidateCompleted(completion) = event else { return None };
        Some(completion.verdict.clone())
    }
}
