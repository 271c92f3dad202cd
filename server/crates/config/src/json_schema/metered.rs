//! An instance that charges for each access. The validator has no limit of its own and cannot be
//! interrupted, so an access past the quota unwinds the stack to [`run_metered`].

use std::{
    borrow::Cow,
    cell::Cell,
    iter,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    slice,
};

use jsonschema::{
    JsonType,
    json::{self, NodeIdentity, SerdeJson},
};
use runlog_common::cost::{self, BYTE_NANOS, Nanos, QuotaExceeded, VALUE_NANOS};
use serde_json::{Map, Number, Value, map};

const ACCESS_NANOS: Nanos = 20;
/// Each error is kept until the validation ends, so their number bounds its memory.
const ERROR_NANOS: Nanos = 1_000;
const MAX_ERRORS: u32 = 10_000;
/// For a string that a backtracking pattern may be matched against.
const BACKTRACKING_NANOS: Nanos = 4_000;

thread_local! {
    static ERROR_COUNT: Cell<u32> = const { Cell::new(0) };
    static HAS_BACKTRACKING: Cell<bool> = const { Cell::new(false) };
}

/// `None` if `validate` needs more than `quota`.
pub fn run_metered<T>(
    quota: Nanos,
    has_backtracking: bool,
    validate: impl FnOnce() -> T,
) -> Option<T> {
    ERROR_COUNT.set(0);
    HAS_BACKTRACKING.set(has_backtracking);
    match cost::run_with_quota(quota, || catch_unwind(AssertUnwindSafe(validate))).0 {
        Ok(result) => Some(result),
        Err(payload) if payload.is::<QuotaExceeded>() => None,
        Err(payload) => resume_unwind(payload),
    }
}

fn charge_cost(cost: Nanos) {
    if let Err(error) = cost::charge_cost(cost) {
        resume_unwind(Box::new(error));
    }
}

/// Charges for comparing or hashing all of `value`.
fn charge_tree(value: &Value) {
    charge_cost(ACCESS_NANOS + value.as_str().map_or(0, str::len) as u64 / 8);
    match value {
        Value::Array(items) => items.iter().for_each(charge_tree),
        Value::Object(fields) => fields.values().for_each(charge_tree),
        _ => {}
    }
}

pub struct MeteredJson;

#[derive(Clone, Copy)]
pub struct Node<'a>(&'a Value);
pub struct Object<'a>(&'a Map<String, Value>);
pub struct Array<'a>(&'a [Value]);

impl<'a> Node<'a> {
    pub fn new(value: &'a Value) -> Self {
        Self(value)
    }

    fn new_charged(value: &'a Value) -> Self {
        charge_cost(ACCESS_NANOS);
        Self(value)
    }

    fn access_value(&self) -> &'a Value {
        Self::new_charged(self.0).0
    }
}

impl json::Json for MeteredJson {
    type Node<'a> = Node<'a>;
    type PreparedKey = String;
    type StringBuffer = ();

    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> String {
        key.into()
    }

    fn with_string_node<T>((): &mut (), text: &str, callback: impl FnOnce(Node<'_>) -> T) -> T {
        charge_cost(VALUE_NANOS + text.len() as u64);
        callback(Node(&text.into()))
    }
}

impl<'a> json::Node<'a, MeteredJson> for Node<'a> {
    type Object = Object<'a>;
    type Array = Array<'a>;
    type Number = &'a Number;

    fn as_object(&self) -> Option<Object<'a>> {
        self.access_value().as_object().map(Object)
    }

    fn as_array(&self) -> Option<Array<'a>> {
        self.access_value().as_array().map(|items| Array(items))
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        let text = self.access_value().as_str()?;
        let length = text.len() as u64;
        charge_cost(match HAS_BACKTRACKING.get() {
            true => BACKTRACKING_NANOS + length * (BYTE_NANOS + length / 1_024),
            false => length * BYTE_NANOS,
        });
        Some(text.into())
    }

    fn as_number(&self) -> Option<&'a Number> {
        self.access_value().as_number()
    }

    fn as_boolean(&self) -> Option<bool> {
        self.access_value().as_bool()
    }

    fn is_null(&self) -> bool {
        self.access_value().is_null()
    }

    fn json_type(&self) -> JsonType {
        json::Node::<SerdeJson>::json_type(&self.access_value())
    }

    fn string_length(&self) -> Option<u64> {
        let text = self.access_value().as_str()?;
        charge_cost(text.len() as u64 / 8);
        Some(text.chars().count() as u64)
    }

    fn equals_value(&self, expected: &Value) -> bool {
        charge_tree(expected);
        json::cmp::equal(self.0, expected)
    }

    /// The validator calls this once for each error that it builds.
    fn to_value(&self) -> Cow<'a, Value> {
        charge_cost(ERROR_NANOS);
        if ERROR_COUNT.replace(ERROR_COUNT.get() + 1) >= MAX_ERRORS {
            resume_unwind(Box::new(QuotaExceeded));
        }
        Cow::Borrowed(self.0)
    }

    fn identity(&self) -> Option<NodeIdentity> {
        json::Node::<SerdeJson>::identity(&self.access_value())
    }
}

impl<'a> json::Object<'a, MeteredJson> for Object<'a> {
    type Node = Node<'a>;
    type MemberName = &'a str;
    type MembersIter = iter::Map<map::Iter<'a>, fn((&'a String, &'a Value)) -> (&'a str, Node<'a>)>;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, key: &String) -> Option<Node<'a>> {
        charge_cost(ACCESS_NANOS);
        self.0.get(key).map(Node)
    }

    fn members(&self) -> Self::MembersIter {
        self.0.iter().map(|(name, value)| {
            charge_cost(name.len() as u64 * BYTE_NANOS);
            (name, Node::new_charged(value))
        })
    }
}

impl<'a> json::Array<'a, MeteredJson> for Array<'a> {
    type Node = Node<'a>;
    type ElementsIter = iter::Map<slice::Iter<'a, Value>, fn(&'a Value) -> Node<'a>>;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn elements(&self) -> Self::ElementsIter {
        self.0.iter().map(Node::new_charged)
    }

    fn is_unique(&self) -> bool {
        self.0.iter().for_each(charge_tree);
        json::unique::is_unique(self.0)
    }
}
