use super::*;

fn parse_config(text: &str) -> Result<Config, String> {
    Config::parse(text, Path::new("/etc/runlog")).map_err(|error| format!("{error:#}"))
}

#[test]
fn empty_file_has_built_in_providers() {
    for text in ["", "\n", "# nothing\n", "\u{feff}", "{}", "providers:\ntools:\nagents:\n"] {
        let config = parse_config(text).unwrap();
        assert_eq!(
            Vec::from_iter(config.providers.keys()),
            ["anthropic", "gemini", "openai", "openrouter"],
            "{text:?}"
        );
        assert_eq!(config.directory, Path::new("/etc/runlog"));
    }
}

#[test]
fn built_in_provider_uses_default_key_unless_base_url_is_set() {
    let config = parse_config(
        "providers:
           anthropic: {models: {m: {price_in_per_mtok: 3}}}
           openai: {base_url: 'http://127.0.0.1:1/v1'}",
    );
    let providers = config.unwrap().providers;
    let anthropic = &providers["anthropic"];
    assert_eq!(anthropic.api, Api::Anthropic);
    assert_eq!(anthropic.api_key_env.as_deref(), Some("ANTHROPIC_API_KEY"));
    assert_eq!(anthropic.models["m"].price_in_per_mtok.unwrap().dollars(), 3.0);
    assert_eq!(providers["openai"].api_key_env, None);
}

#[test]
fn relative_paths_resolve_against_config_directory() {
    let text = "agents: [a.yaml, /b.yaml]\nproviders: {s: {api: scripted, script: s.yaml}}";
    let config = parse_config(text).unwrap();
    assert_eq!(config.agents, [Path::new("/etc/runlog/a.yaml"), Path::new("/b.yaml")]);
    assert_eq!(config.providers["s"].script, Some("/etc/runlog/s.yaml".into()));
}

#[test]
fn errors_report_cause_and_location() {
    for (text, expected_cause, expected_location) in [
        ("agents: []\ntool: {}", "unknown field `tool`", "line 2"),
        ("tools:\n  a:\n    timeout: 1", "unknown field `timeout`", "line 3"),
        ("tools:\n  a:\n    max_attempts: 1\n    timeout_s: 0", "seconds", "line 4"),
        ("tools:\n  a:\n    timeout_s: .nan", "seconds", "line 3"),
        ("tools:\n  a:\n    max_attempts: 0", "at least 1", "line 3"),
        ("tools:\n  a:\n    command: []", "a program", "line 3"),
        ("tools:\n  a:\n    parameters: {type: thing}", "JSON Schema", "line 3"),
        ("tools:\n  a: {}\n  b c: {}", "not a name", "line 3"),
        ("tools:\n  a: {pass_env: [A]}", "need a `command`", "tools.a"),
        ("retention: [{older_than: 6m}]", "`min` or `months`", "retention[0].older_than"),
        ("mcp:\n  a: {}", "either `command` or `url`", "mcp.a"),
        ("mcp:\n  a: {command: [x], prefix: a/}", "prefix", "mcp.a"),
        (
            "mcp:\n  a: {url: 'http://h', oauth: {client_id: c, client_secret_env: S}}",
            "issuer",
            "line 2",
        ),
        ("providers:\n  a: {}", "`api` is missing", "providers.a"),
        ("providers:\n  a: {api: anthropic}", "`base_url` is missing", "providers.a"),
        ("providers:\n  gemini: {store: true}", "does not apply", "providers.gemini"),
        ("providers:\n  openai:\n    base_url: localhost:80", "http://", "line 3"),
        ("providers:\n  openai:\n    models: {m: {price_in_per_mtok: -1}}", "amount", "line 3"),
    ] {
        let error = parse_config(text).unwrap_err();
        assert!(
            error.contains(expected_cause) && error.contains(expected_location),
            "{text}\n{error}"
        );
    }
}

#[test]
fn error_omits_api_key_given_as_variable_name() {
    let error = parse_config("providers: {openai: {api_key_env: sk-secret}}").unwrap_err();
    assert!(error.contains("environment variable") && !error.contains("secret"), "{error}");
}

#[test]
fn openai_defaults_to_responses_api_only_on_openai_hosts() {
    for (entry, expected_api) in [
        ("{base_url: 'https://api.openai.com/v1'}", Api::OpenaiResponses),
        ("{base_url: 'https://eu.api.openai.com/v1'}", Api::OpenaiResponses),
        ("{base_url: 'https://api.openai.com/v1', api: openai-chat}", Api::OpenaiChat),
        ("{base_url: 'https://api.openai.com.example.org/v1'}", Api::OpenaiChat),
        ("{base_url: 'http://127.0.0.1:8080/v1'}", Api::OpenaiChat),
    ] {
        let config = parse_config(&format!("providers: {{openai: {entry}}}")).unwrap();
        assert_eq!(config.providers["openai"].api, expected_api, "{entry}");
    }
}
