//! The parameter `output_schema`: validation of a final answer, and the prompts that request and
//! repair it.

use runlog_config::json_schema::model_output::{extract_object, strip_code_fence};
use runlog_proto::Json;
use serde::Deserialize;

use super::calls::ReplySchema;

const DEFAULT_MAX_REPAIRS: u32 = 2;

#[derive(Clone, Copy)]
pub struct OutputSettings<'a> {
    schema: &'a ReplySchema,
    pub max_repairs: u32,
}

impl<'a> OutputSettings<'a> {
    pub fn from_fields(schema: &'a Option<ReplySchema>, max_repairs: Option<u32>) -> Option<Self> {
        let max_repairs = max_repairs.unwrap_or(DEFAULT_MAX_REPAIRS);
        schema.as_ref().map(|schema| Self { schema, max_repairs })
    }

    /// The schema for the provider's structured output, which requires an object at the root.
    pub fn get_response_schema(self) -> Option<Json> {
        #[derive(Deserialize)]
        struct Root {
            r#type: String,
        }
        let is_object = self.schema.json.decode().is_ok_and(|root: Root| root.r#type == "object");
        is_object.then(|| self.schema.json.clone())
    }

    /// Not every provider enforces a schema, or shows it to the model.
    pub fn format_instructions(self) -> String {
        format!(
            "Your final answer must be only JSON that matches this schema: {}",
            self.schema.json
        )
    }

    pub fn format_repair_prompt(self, violation: &str) -> String {
        format!("That answer cannot be used: {violation}\n{}", self.format_instructions())
    }

    /// Returns the value of `answer`, or a description of why it is invalid.
    pub fn parse_answer(self, answer: &str) -> Result<Json, String> {
        let output = Json::parse(strip_code_fence(answer)).or_else(|_| extract_object(answer));
        let output = output.map_err(|error| format!("output: not JSON: {error}"))?;
        let output = output.without_duplicate_keys();
        self.schema.validator.find_violation("output", output.as_str()).map_or(Ok(output), Err)
    }
}
