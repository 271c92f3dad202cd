//! The mock server over stdio. Environment variables configure it:
//!
//! - `MOCK_REVISION`: the protocol revision, by default 2025-06-18.
//! - `MOCK_TOOLS`, `MOCK_LABEL`: extra tool definitions as JSON, and the label in their results.
//! - `MOCK_STRICT`: exit if the first request is not `initialize`, as some old servers do.

use std::{
    env, fs,
    io::{self, Write},
    process,
    sync::Barrier,
    thread,
    time::Duration,
};

use serde_json::Value;

use super::{Protocol, build_notification};

/// The file that logs each message that the server receives, one per line.
pub const MESSAGE_LOG_FILE: &str = "mcp.jsonl";
/// The file that logs `begin N` and `end N` for each call to `read` or `write` with the argument
/// `n`.
pub const INTERVALS_FILE: &str = "intervals";

fn append_line(path: &str, line: &str) {
    let mut file = fs::File::options().create(true).append(true).open(path).unwrap();
    file.write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// `quit` exits the process after the response. `crash` and the first attempt of `crash_reading`
/// exit before it.
pub fn serve_stdio() -> io::Result<()> {
    let extra_tools = env::var("MOCK_TOOLS").unwrap_or("[]".into());
    let protocol = Protocol {
        revision: env::var("MOCK_REVISION").unwrap_or("2025-06-18".into()),
        extra_tools: serde_json::from_str::<Vec<Value>>(&extra_tools)?.into(),
        label: env::var("MOCK_LABEL").unwrap_or_default(),
    };
    let mut subscription_id = None;
    for (index, line) in io::stdin().lines().enumerate() {
        let line = line?;
        append_line(MESSAGE_LOG_FILE, &line);
        let message: Value = serde_json::from_str(&line)?;
        let (method, params) = (&message["method"], &message["params"]);
        let is_first_attempt = params["_meta"]["RUNLOG_ATTEMPT"] == "1";
        if params["name"] == "crash" || params["name"] == "crash_reading" && is_first_attempt {
            eprintln!("out of memory");
            process::exit(1);
        }
        if index == 0 && method != "initialize" && env::var_os("MOCK_STRICT").is_some() {
            process::exit(1);
        }
        if method == "subscriptions/listen" {
            subscription_id = Some(message["id"].clone());
        }
        let Some(response) = protocol.handle_message(&message) else { continue };
        if params["name"] == "read" || params["name"] == "write" {
            let params = params.clone();
            thread::spawn(move || respond_after_delay(&params, &response));
            continue;
        }
        println!("{response}");
        if params["name"] == "set_tools"
            && (subscription_id.is_some() || !protocol.is_current_revision())
        {
            println!(
                "{}",
                build_notification("notifications/tools/list_changed", subscription_id.as_ref())
            );
        }
        if params["name"] == "quit" {
            // Simulates an interpreter's slow shutdown.
            thread::sleep(Duration::from_millis(300));
            break;
        }
    }
    Ok(())
}

/// A `read` call ends only after a second one has begun, so it hangs unless the two run in
/// parallel.
fn respond_after_delay(params: &Value, response: &Value) {
    static READ_BARRIER: Barrier = Barrier::new(2);
    let call_number = &params["arguments"]["n"];
    append_line(INTERVALS_FILE, &format!("begin {call_number}"));
    if params["name"] == "read" {
        READ_BARRIER.wait();
    }
    thread::sleep(Duration::from_millis(50));
    append_line(INTERVALS_FILE, &format!("end {call_number}"));
    println!("{response}");
}
