//! Checks that stored records tolerate fields that a later version appends.

use std::sync::Arc;

use rmpv::Value;
use runlog_common::codec::{decode, encode};
use runlog_proto::catalog::{Budget, OutcomeKind};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    call::{Call, CallKey, GuardResult, Phase, Work},
    run_record::{RunEnd, RunRecord},
    session::Session,
};

/// Asserts that `record` decodes unchanged when a field is appended to each array at `paths`.
fn assert_extra_fields_ignored<T: Serialize + DeserializeOwned>(record: &T, paths: &[&[usize]]) {
    let mut value = rmpv::decode::read_value(&mut &encode(record)[..]).unwrap();
    for path in paths {
        let target = path.iter().fold(&mut value, |value, index| match value {
            Value::Array(items) => &mut items[*index],
            Value::Map(entries) => &mut entries[*index].1,
            other => panic!("{other} has no element {index}"),
        });
        let Value::Array(fields) = target else { panic!("{path:?} is not a struct") };
        fields.push(Value::Array(vec!["new".into(), 7.into()]));
        let mut bytes = Vec::new();
        rmpv::encode::write_value(&mut bytes, &value).unwrap();
        assert_eq!(encode(&decode::<T>(&bytes).unwrap()), encode(record), "{path:?}");
    }
}

#[test]
fn decode_ignores_appended_fields() {
    let record = RunRecord {
        agent: "support".into(),
        budget: Budget { max_steps: Some(3), deadline_s: Some(1.5), ..Budget::default() },
        end: Some(RunEnd { kind: OutcomeKind::Success, seq: u64::MAX, ended_at: 2 }),
        session: Some(Session::default()),
        ..RunRecord::default()
    };
    assert_extra_fields_ignored(&record, &[&[11], &[12], &[]]);

    let mut call = Call::new(CallKey::Request(1), 1, "id".into(), Work::Model(Default::default()));
    call.guard_result = Some(GuardResult::Redacted(2));
    for phase in [
        Phase::Backoff,
        Phase::AwaitingBudget(Arc::from("root")),
        Phase::Queued { queue: "q".into(), queued_at: 5, lane: Default::default() },
    ] {
        call.phase = phase;
        assert_extra_fields_ignored(&call, &[&[3, 0], &[]]);
    }
    assert_extra_fields_ignored(&call, &[&[4, 0]]);
    assert!(decode::<Call>(&encode(&record)).is_err());
}
