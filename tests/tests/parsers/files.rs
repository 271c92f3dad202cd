//! Agent files and configuration files, made by changing the examples.

use std::{fs, path::Path, sync::LazyLock};

use proptest::{prelude::*, sample::Index};
use runlog_agent::AgentFile;
use runlog_config::{Config, yaml};
use serde_json::Value;

use super::{
    apply_byte_edits, build_config, generate_boundary_value, generate_byte_edits,
    replace_nested_value,
};

/// Has the sections that no example has.
const CONFIG: &str = r#"
providers: {local: {api: openai-chat, base_url: "http://127.0.0.1:1/v1", requests_per_min: 5, timeout_s: 9}}
tools: {refund: {command: [echo], requires_approval: arguments.amount > 100, approval_expiry_s: 5}}
guards: [{name: cards, regex: {card: '\d{16}'}, timeout_s: 3}, {name: words, denylist: [a b]}]
redaction: {keys: [birthday], patterns: {employee: 'E\d{6}'}, except: [email]}
schedules:
  nightly: {cron: "0 2 * * *", timezone: Europe/Berlin, agent: a, budget: {max_cost: 1}}
  poll: {every: 30s, agent: a, labels: {team: blue}}
retention: [{older_than: 30d, delete: true}]
limits: {default: {daily_cost: 100, per_user: {daily_cost: 2}}}
memory: {store: worker, timeout_s: 20, max_attempts: 3}
"#;

/// The text of each sample, and whether it is a configuration file.
static SAMPLES: LazyLock<Vec<(String, bool)>> = LazyLock::new(|| {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/algorithms");
    let mut paths =
        Vec::from_iter(fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "yaml"));
    paths.sort();
    let examples =
        paths.iter().map(|path| (fs::read_to_string(path).unwrap(), path.ends_with("runlog.yaml")));
    examples.chain(std::iter::repeat_n((CONFIG.into(), true), 4)).collect()
});

/// Returns the file's settings in a canonical form.
fn parse_file(text: &str, is_config: bool) -> Result<String, String> {
    match is_config {
        true => Config::parse(text, Path::new("."))
            .map(|config| config.digest.unwrap_or_default())
            .map_err(|error| format!("{error:#}")),
        false => AgentFile::parse(text)
            .map(|file| file.json.to_string())
            .map_err(|error| error.to_string()),
    }
}

/// An error is one short message, and an accepted agent file is accepted again once it is stored.
fn check_parse_result(text: &str, is_config: bool) -> Result<(), TestCaseError> {
    match parse_file(text, is_config) {
        Ok(json) if !is_config => {
            let stored_json = AgentFile::from_stored(&json).map(|file| file.json.to_string());
            prop_assert_eq!(stored_json.map_err(|error| error.to_string()), Ok(json));
        }
        Ok(_) => {}
        Err(message) => prop_assert!((1..2_000).contains(&message.len()), "{message}"),
    }
    Ok(())
}

#[test]
fn files_saved_with_other_conventions_have_the_same_settings() {
    for (text, is_config) in &*SAMPLES {
        let expected = Ok(parse_file(text, *is_config).unwrap());
        let json = format!("{:#}", yaml::parse::<Value>(text).unwrap());
        for variant in [
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
            format!("\n\n%YAML 1.2\n--- # start\n{text}...\n\n"),
            json.replace("  \"", "\t\""),
        ] {
            assert_eq!(parse_file(&variant, *is_config), expected, "{variant}");
        }
    }
}

#[test]
fn number_or_boolean_in_a_text_field_of_an_agent_is_rejected() {
    for (key, value) in [("system", "true"), ("description", "2024")] {
        let message =
            parse_file(&format!("name: a\nmodel: b/c\n{key}: {value}"), false).unwrap_err();
        assert!(message.starts_with(key) && message.contains("expected a string"), "{message}");
    }
}

proptest! {
    #![proptest_config(build_config(96))]

    #[test]
    fn damaged_text_is_parsed_or_rejected(sample: Index, edits in generate_byte_edits()) {
        let (text, is_config) = sample.get(&SAMPLES);
        let bytes = apply_byte_edits(text.as_bytes(), edits);
        check_parse_result(&String::from_utf8_lossy(&bytes), *is_config)?;
    }

    #[test]
    fn any_value_of_a_field_is_parsed_or_rejected(
        sample: Index,
        field: Index,
        value in generate_boundary_value(),
    ) {
        let (text, is_config) = sample.get(&SAMPLES);
        let mut document = yaml::parse(text).unwrap();
        replace_nested_value(&mut document, field, value);
        check_parse_result(&document.to_string(), *is_config)?;
    }
}
