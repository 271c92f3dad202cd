//! A restriction that has no value, or that names nothing, fails closed.

use runlog_config::Config;
use runlog_sdk::{Validator, Worker, catalog::Verdict};
use runlog_tests::{TestEnvironment, mock_model};
use serde_json::json;

use crate::tenancy::{build_key_entry, start_worker_and_put_agent};

async fn get_start_error(environment: &TestEnvironment, config: &str) -> String {
    environment.write_file("runlog.yaml", config);
    let output = environment.run_command(&["serve", "--listen", "127.0.0.1:0"]).await;
    assert!(!output.status.success(), "{config}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn y4_a_null_restriction_in_the_configuration_is_an_error() {
    let parse =
        |text: &str| Config::parse(text, "/".as_ref()).map_err(|error| format!("{error:#}"));
    for (text, path) in [
        ("tools:\n  refund:\n    requires_approval:\n", "tools.refund.requires_approval"),
        ("tools: {params: {tenants: ~}}", "tools.params.tenants"),
        ("tools: {a: {approval_expiry_s: null}}", "tools.a.approval_expiry_s"),
        ("tools: {a: {parameters: }}", "tools.a.parameters"),
        ("providers: {openai: {tenants: }}", "providers.openai.tenants"),
        ("mcp: {m: {command: [cat], only: }}", "mcp.m.only"),
        ("validators: {v: {tenants: }}", "validators.v.tenants"),
        ("guards:", "guards"),
        (
            "guards: [{name: g, tool_allowlist: {arguments: }}]",
            "guards[0].tool_allowlist.arguments",
        ),
        ("limits: {default: {budget: {max_cost: }}}", "limits.default.budget.max_cost"),
        ("limits: {tenants: {acme: {daily_cost: }}}", "limits.tenants.acme.daily_cost"),
        ("retention: [{older_than: 1d, tenant: }]", "retention[0].tenant"),
        ("auth: {keys: {k: {key_env: K, tenant: t, user: }}}", "auth.keys.k.user"),
        ("tls:", "tls"),
    ] {
        let error = parse(text).unwrap_err();
        assert!(error.starts_with(&format!("{path}: this setting has no value")), "{error}");
    }
    parse("redaction:\ntools: {a: {description: , parameters: {default: null}}}").unwrap();
    parse("providers: {openai: {params: {stop: null}}}").unwrap();
}

#[tokio::test]
async fn y4_a_null_restriction_in_an_agent_file_is_an_error() {
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let build_workflow = |node: &str| format!("algorithm: workflow\nnodes: [{{id: n, {node}}}]");
    for (fields, path) in [
        ("budget:".into(), "budget"),
        ("budget: {max_cost: }".into(), "budget.max_cost"),
        ("max_turns:".into(), "max_turns"),
        ("recall: {as_of: }".into(), "recall.as_of"),
        (build_workflow("tool: t, when: "), "nodes[0].when"),
        (build_workflow("agent: {budget: {deadline_s: }}"), "nodes[0].agent.budget.deadline_s"),
    ] {
        let error =
            server.create_client().put_agent(format!("name: a\n{fields}")).await.unwrap_err();
        assert!(error.to_string().contains(&format!("{path}: this setting has no")), "{error}");
    }
    let workflow_with_null_argument = build_workflow("tool: t, args: {budget: null}");
    server
        .create_client()
        .put_agent(format!("name: a\ndescription:\n{workflow_with_null_argument}"))
        .await
        .unwrap();
}

#[tokio::test]
async fn y1_restriction_for_a_tenant_without_a_key_fails_startup() {
    let environment = TestEnvironment::create();
    let keys = serde_json::Map::from_iter([build_key_entry("k", "acme", "", "run")]);
    let auth = json!({"keys": keys});
    for (setting, path) in [
        ("retention: [{older_than: 1d, tenant: Acme}]", "retention"),
        ("limits: {tenants: {acne: {max_open_runs: 1}}}", "limits.tenants"),
        ("guards: [{name: g, max_length: 1, tenants: [acme-corp]}]", "guards.g.tenants"),
    ] {
        let error = get_start_error(&environment, &format!("auth: {auth}\n{setting}")).await;
        assert!(error.contains(path) && error.contains(r#"did you mean "acme"?"#), "{error}");
    }
}

#[tokio::test]
async fn y1_a_tenant_is_not_served_or_erased_while_a_restriction_misspells_it() {
    let environment = TestEnvironment::create();
    let config = "limits: {tenants: {Acme: {max_open_runs: 1}, team-a: {max_open_runs: 1}}}";
    environment.write_file("runlog.yaml", config);
    let mut server = environment.start_server().await;
    let [acme, team_b] = ["acme", "team-b"].map(|tenant| server.create_client().for_tenant(tenant));
    let _workers =
        (start_worker_and_put_agent(&acme).await, start_worker_and_put_agent(&team_b).await);
    let error = acme.start("pseudo").task("[]").await.err().unwrap().to_string();
    assert!(error.contains(r#"the tenant "Acme"; did you mean "acme"?"#), "{error}");
    let run = team_b.start("pseudo").task("[]").await.unwrap();
    mock_model::get_tool_results(&run).await;
    server.process.kill().await;

    // The default policy would delete the run that the misspelled one is meant to keep.
    let retention = "retention:
      - {older_than: 1ms, delete: true}
      - {older_than: 7y, delete: true, tenant: Team_B}";
    assert!(get_start_error(&environment, retention).await.contains(r#"did you mean "team-b"?"#));
    environment.write_file("runlog.yaml", "");
    server.restart().await;
    assert_eq!(run.state().await.unwrap().status, "success");
}

#[tokio::test]
async fn y1_misspelled_validator_provider_or_escalated_tool_is_rejected() {
    let environment = TestEnvironment::create();
    let config =
        "guards: [{name: g, tool_allowlist: {allowed: [drop-table], escalate: [drop_table]}}]";
    let error = get_start_error(&environment, config).await;
    assert!(error.contains(r#""drop_table""#) && error.contains(r#""drop-table""#), "{error}");

    let config = "validators: {check_sql: {tenants: [other]}}\n\
                  providers: {Pseudo: {api: worker, tenants: [other]}, local: {api: scripted, script: s.yaml}}";
    environment.write_file("runlog.yaml", config);
    environment.write_file("s.yaml", "replies: [{text: hello}]");
    let server = environment.start_server().await;
    let validator = Validator::new("check-sql", |_, _| async { Ok(Verdict::reject("no")) });
    let worker = Worker::new(server.create_client())
        .provider(mock_model::create_provider())
        .validator(validator);
    let _worker = worker.start().await.unwrap();
    let validator_fields = "algorithm: generate_test_repair, validator: check-sql, model: local/m";
    for (fields, expected) in [
        (
            validator_fields,
            r#"validators.check_sql in runlog.yaml matches nothing; did you mean "check-sql"?"#,
        ),
        (
            "model: pseudo/one",
            r#"providers.Pseudo in runlog.yaml matches nothing; did you mean "pseudo"?"#,
        ),
    ] {
        let builder = server.create_client().start("").definition(format!("{{name: a, {fields}}}"));
        let error = builder.await.err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
