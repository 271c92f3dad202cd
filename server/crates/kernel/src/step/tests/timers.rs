//! Timers and deadlines.

use super::harness::{Harness, ROOT_ID, SECOND};

/// Makes no calls, and waits for the signal `go`.
const IDLE_AGENT: &str = "algorithm: fsm\ninitial: a\ntransitions: {a: {go: b}}\nterminal: [b]";
const DAY: u64 = 86_400 * SECOND;

#[test]
fn timers_fire_once_in_order_of_due_time() {
    let mut harness = Harness::new();
    harness.start_run("{}").assert_ok();
    harness.set_timer("third", 3 * SECOND).assert_events("timer.set");
    harness.set_timer("second", SECOND).assert_events("timer.set");
    harness.set_timer("first", 0).assert_events("timer.set timer.fired/first");
    harness.advance_clock(SECOND - 1).assert_events("");
    harness.advance_clock(5 * SECOND).assert_events("timer.fired/second timer.fired/third");
}

#[test]
fn all_overdue_timers_fire_even_if_they_need_several_transitions() {
    let timer_count = crate::MAX_WORK_UNITS / 4 + 1;
    let mut harness = Harness::new();
    harness.start_run("{}").assert_ok();
    for _ in 0..timer_count {
        harness.set_timer("due", SECOND).assert_ok();
    }
    harness.advance_clock(SECOND).assert_events(&"timer.fired/due ".repeat(timer_count));
}

#[test]
fn end_of_a_run_clears_its_timers_and_its_deadline() {
    let mut harness = Harness::new();
    harness.start_run("budget: {deadline_s: 60}").assert_ok();
    harness.set_timer("reminder", DAY).assert_ok();
    harness.cancel_run(ROOT_ID).assert_ok();
    harness.advance_clock(2 * DAY).assert_events("");
}

#[test]
fn deadline_ends_the_run_at_its_due_time() {
    let mut harness = Harness::new();
    harness.start_run(&format!("{IDLE_AGENT}\nbudget: {{deadline_s: 86400}}")).assert_ok();
    harness.advance_clock(DAY - 1).assert_events("");
    harness.advance_clock(1).assert_events("timer.fired/deadline run.completed/timeout");
}
