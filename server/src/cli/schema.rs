//! `runlog schema`: JSON Schemas for editors, generated from the types that deserialize the files.

use std::process::ExitCode;

use anyhow::Result;
use runlog_agent::AnyDefinition;
use runlog_config::Config;
use schemars::generate::SchemaSettings;
use serde_json::json;

use super::{args::SchemaKind, output::Output};

pub fn print_schema(kind: SchemaKind) -> Result<ExitCode> {
    // Draft 7 has the best editor support.
    let generator = SchemaSettings::draft07().into_generator();
    let schema = match kind {
        SchemaKind::Config => generator.into_root_schema_for::<Config>().to_value(),
        SchemaKind::Agent => {
            /// A runlog agent.
            #[derive(schemars::JsonSchema)]
            #[schemars(extend("required" = json!(["name"])))]
            struct AgentFile(AnyDefinition);
            generator.into_root_schema_for::<AgentFile>().to_value()
        }
    };
    let mut output = Output::new(false);
    output.write_line(&format!("{schema:#}"))?;
    output.flush().map(|()| ExitCode::SUCCESS)
}
