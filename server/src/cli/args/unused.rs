//! Finds a flag that the selected command would ignore. Environment variables are exempt, since a
//! shell sets them for every command.

use clap::{ArgMatches, parser::ValueSource};

use super::GlobalArgs;

const STORE_FLAGS: &[&str] = &["config", "data", "fdb", "fdb_prefix"];
const CONNECTION_FLAGS: &[&str] = &["token", "ca_cert"];
const CLIENT_FLAGS: &[&str] = &["server", "token", "ca_cert"];

/// Returns the error message for the first command-line flag that has no effect.
pub fn find_unused_flag(matches: &ArgMatches, globals: &GlobalArgs) -> Option<String> {
    let (command, arguments) = matches.subcommand()?;
    let (is_remote, scenario) = (!globals.server.is_empty(), arguments.subcommand_name());
    let ignored_flags: &[&[&str]] = match command {
        "serve" => &[CLIENT_FLAGS, &["tenant", "json"]],
        "key" => &[CLIENT_FLAGS, STORE_FLAGS],
        "schema" => &[CLIENT_FLAGS, STORE_FLAGS, &["tenant"]],
        "completions" => &[CLIENT_FLAGS, STORE_FLAGS, &["tenant", "json"]],
        "compact" | "repair" => &[&["config", "tenant"]],
        "verify" => &[&["tenant"]],
        "bench" if scenario.is_some() => {
            &[&["config", "data", "fdb_prefix", "tenant", "latency_runs", "long_turns"]]
        }
        "bench" if is_remote => &[],
        "bench" => &[&["config", "data", "fdb_prefix", "tenant"]],
        _ => &[],
    };
    let has_tls = globals.server.iter().any(|url| url.starts_with("https://"));
    let command_context = format!("on `{command}`");
    let command_rules = ignored_flags.iter().map(|flags| (*flags, command_context.as_str()));
    let target_rules = match is_remote && command != "serve" {
        true => vec![(STORE_FLAGS, "with --server or RUNLOG_SERVER")],
        false => vec![(CONNECTION_FLAGS, "without --server")],
    };
    let scheme_rule = (!has_tls).then_some((&["ca_cert"][..], "without an https:// server"));
    command_rules.chain(target_rules).chain(scheme_rule).find_map(|(flags, context)| {
        let is_on_command_line =
            |id: &&&str| arguments.value_source(id) == Some(ValueSource::CommandLine);
        let flag = flags.iter().find(is_on_command_line)?.replace('_', "-");
        Some(format!("--{flag} has no effect {context}"))
    })
}
