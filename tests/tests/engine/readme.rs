//! The README's example works as documented, and the manual matches the code.

use std::path::Path;

use runlog_sdk::catalog::Payload;
use runlog_tests::{
    TestEnvironment,
    process::{Process, read_lines},
    wait_until,
};

#[tokio::test]
async fn readme_example_refunds_once_despite_a_kill() {
    let environment = TestEnvironment::create();
    for file in
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/support").read_dir().unwrap()
    {
        let path = file.unwrap().path();
        if path.extension().is_some_and(|extension| extension != "log") {
            environment.write_file(
                path.file_name().unwrap().to_str().unwrap(),
                std::fs::read(&path).unwrap(),
            );
        }
    }
    let run_arguments = ["run", "support", "Order A1 never came.", "--id", "first"];
    let mut first_process = Process::spawn(&mut environment.build_command(&run_arguments));
    let check_refund_logged = async || {
        let events = environment.run_command(&["events", "first", "--json"]).await.stdout;
        String::from_utf8_lossy(&events).contains("Refunded").then_some(())
    };
    wait_until("the refund", async || read_lines(&environment.resolve_path("refunds.log")).pop())
        .await;
    wait_until("its result", check_refund_logged).await;
    first_process.kill().await;
    assert_eq!(
        environment.get_stdout(&run_arguments).await,
        "I am sorry: order A1 was lost on its way. Refunded $42.50.\n"
    );
    assert_eq!(read_lines(&environment.resolve_path("refunds.log")), ["first A1 42.50"]);
    environment.get_stdout(&["verify"]).await;
}

#[test]
fn the_manual_describes_exactly_the_event_types_that_exist() {
    let page = include_str!("../../../docs/events.md");
    let first_cells = page.lines().filter_map(|line| line.strip_prefix("| `")?.split_once('`'));
    let mut documented_types: Vec<_> =
        first_cells.map(|(name, _)| name).filter(|name| name.contains('.')).collect();
    let mut actual_types = Payload::TYPES.to_vec();
    documented_types.sort_unstable();
    actual_types.sort_unstable();
    assert_eq!(documented_types, actual_types);
}
