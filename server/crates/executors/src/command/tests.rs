use std::{collections::BTreeMap, fs};

use rustix::process::{Pid, test_kill_process};
use serde_json::{Value, json};

use super::*;

fn build_shell_program(script: &str, directory: &Path) -> Program {
    let variables = BTreeMap::from([("SET".into(), "by the file".into())]);
    let command = ["sh", "-c", script].map(String::from);
    Program::new(&command, &variables, &["CARGO_PKG_NAME".into()], directory).unwrap()
}

async fn run_script(script: &str, arguments: Value) -> Result<Json, Failure> {
    run_command(
        &build_shell_program(script, Path::new("/")),
        &arguments.into(),
        &[("RUNLOG_ATTEMPT", "1".into())],
    )
    .await
}

#[tokio::test]
async fn output_is_parsed_as_json_with_text_fallback() {
    for (script, expected) in [
        ("cat", r#"{"a":"x\u0000y"}"#),
        ("echo ' 1.50000000000000000001 '", "1.50000000000000000001"),
        ("printf 'two\\nlines\\r\\n'", r#""two\nlines""#),
        (r#"echo '{"mean":NaN}'"#, r#""{\"mean\":NaN}""#),
        (r#"printf '"a\377b"'"#, "\"\\\"a\u{fffd}b\\\"\""),
        (r"printf '\357\273\277[1]'", "[1]"),
        ("true", r#""""#),
    ] {
        assert_eq!(run_script(script, json!({"a": "x\0y"})).await.unwrap().as_str(), expected);
    }
}

#[tokio::test]
async fn large_input_may_be_echoed_or_ignored() {
    let large_input = json!({"text": "x".repeat(1 << 20)});
    assert_eq!(run_script("cat", large_input.clone()).await, Ok(large_input.clone().into()));
    assert_eq!(run_script("echo 1", large_input).await.unwrap().as_str(), "1");
}

#[tokio::test]
async fn failure_includes_exit_status_and_stderr_tail() {
    let failure = run_script("seq 100000 >&2; echo no such order >&2; exit 3", json!({})).await;
    let Failure { message, abandoned, .. } = failure.unwrap_err();
    assert!(message.contains("status 3") && message.ends_with("no such order"), "{message}");
    assert!(message.len() < 4096 && !abandoned);
    assert!(run_script("kill -9 $$", json!({})).await.unwrap_err().abandoned);

    let missing_program =
        Program::new(&["./missing".into()], &BTreeMap::new(), &[], Path::new("/"));
    let failure = run_command(&missing_program.unwrap(), &Json::null(), &[]).await.unwrap_err();
    assert!(failure.message.contains("cannot start /./missing"), "{failure}");
}

#[tokio::test]
async fn oversized_output_is_rejected_with_its_size() {
    let failure = run_script("head -c 70000000 /dev/zero", json!({})).await.unwrap_err();
    assert_eq!(failure.message, "the output is 70000000 bytes, over the limit of 67108864");
    assert!(run_script("yes", json!({})).await.unwrap_err().message.contains("at least"));
}

#[tokio::test]
async fn only_configured_environment_variables_are_passed() {
    assert!(std::env::var_os("CARGO_MANIFEST_DIR").is_some());
    let script = "echo $SET,$CARGO_PKG_NAME,$RUNLOG_ATTEMPT,$CARGO_MANIFEST_DIR";
    assert_eq!(
        run_script(script, json!({})).await.unwrap().to_text(),
        "by the file,runlog-executors,1,"
    );
}

/// Whether process `pid` is running. A zombie that has not been reaped counts as terminated.
fn is_running(pid: i32) -> bool {
    let is_zombie =
        fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") Z"));
    test_kill_process(Pid::from_raw(pid).unwrap()).is_ok() && !is_zombie
}

async fn wait_until<T>(probe: impl Fn() -> Option<T>) -> T {
    let poll_loop = async {
        loop {
            match probe() {
                Some(value) => break value,
                None => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    };
    timeout(Duration::from_secs(60), poll_loop).await.unwrap()
}

#[tokio::test]
async fn dropping_a_call_kills_its_descendants() {
    let directory = tempfile::tempdir().unwrap();
    let (program, arguments) =
        (build_shell_program("sleep 600 & echo $! >pid; wait", directory.path()), Json::null());
    let read_pid = || fs::read_to_string(directory.path().join("pid")).ok()?.trim().parse().ok();
    let pid = tokio::select! {
        result = run_command(&program, &arguments, &[]) => panic!("{result:?}"),
        pid = wait_until(read_pid) => pid,
    };
    wait_until(|| (!is_running(pid)).then_some(())).await;
}

#[tokio::test]
async fn background_process_does_not_block_the_call_and_is_killed() {
    let pid = run_script("sleep 600 & echo $!", json!({})).await.unwrap().decode().unwrap();
    wait_until(|| (!is_running(pid)).then_some(())).await;
}
