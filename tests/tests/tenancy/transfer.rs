//! Tests the authorization of exports, imports and forks.

use runlog_sdk::Client;
use runlog_tests::TestEnvironment;
use serde_json::{Map, json};

use crate::tenancy::{
    Fixture, build_key_entry, get_error_reason, start_gated_run, start_worker_and_put_agent,
};

#[tokio::test]
async fn export_contains_only_readable_runs_and_is_a_backup_only_for_an_admin() {
    let fixture = Fixture::new(json!({})).await;
    let _worker = start_worker_and_put_agent(&fixture.create_client("acme")).await;
    for user in ["ann", "bob"] {
        start_gated_run(&fixture.create_client(user), &format!("{user}s-run")).await;
    }
    for (key, has_bobs_run, is_backup) in
        [("ann", false, false), ("read", true, false), ("acme", true, true)]
    {
        let export =
            ["export", "--tenant", "acme", "--server", &fixture.server.url, "--token", key];
        let export = fixture.environment.get_stdout(&export).await;
        let contains_flags =
            ["anns-run", "bobs-run", "incarnation"].map(|text| export.contains(text));
        assert_eq!(contains_flags, [true, has_bobs_run, is_backup], "{key}");
    }
    let all_tenants_output = fixture
        .environment
        .run_command(&["export", "--server", &fixture.server.url, "--token", "acme"])
        .await;
    assert!(!all_tenants_output.status.success() && all_tenants_output.stdout.is_empty());

    let fork_run = |client: Client| client.run("anns-run").fork(0);
    assert_eq!(get_error_reason(fork_run(fixture.create_client("run")).await), "DENIED");
    assert_eq!(
        get_error_reason(fork_run(fixture.create_client("ann")).model("pseudo/two").await),
        "DENIED"
    );
    assert_eq!(
        get_error_reason(fork_run(fixture.create_client("ann")).id("bobs-run").await),
        "RUN_EXISTS"
    );
    assert_eq!(
        fork_run(fixture.create_client("ann")).await.unwrap().state().await.unwrap().user,
        "ann"
    );
}

#[tokio::test]
async fn import_requires_the_scopes_of_every_operation_in_a_file() {
    let environment = TestEnvironment::create();
    let keys = Map::from_iter([
        build_key_entry("admin", "*", "", "delegate admin"),
        build_key_entry("importer", "*", "", "delegate admin define run"),
        build_key_entry("resumer", "*", "", "delegate admin define run approve"),
    ]);
    environment.write_file("runlog.yaml", json!({"auth": {"keys": keys}}).to_string());
    let server = environment.start_server().await;
    environment.write_file("empty.jsonl", environment.get_stdout(&["export"]).await);
    for (key, expected_success) in
        [("admin", [false, false]), ("importer", [true, false]), ("resumer", [true, true])]
    {
        let import_args =
            ["import", "empty.jsonl", "--server", &server.url, "--token", key, "--resume"];
        for (args, expected_success) in
            [&import_args[..6], &import_args].into_iter().zip(expected_success)
        {
            assert_eq!(
                environment.run_command(args).await.status.success(),
                expected_success,
                "{args:?}"
            );
        }
    }
}
