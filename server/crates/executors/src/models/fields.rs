//! Accessors for a provider's JSON, in which any field may be missing or null.

use serde_json::{Map, Value};

pub type Object = Map<String, Value>;

pub fn read_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn read_array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Returns the non-null fields of `value` that are listed in `names`.
pub fn select_fields(value: &Value, names: &[&str]) -> Object {
    let present_names = names.iter().filter(|name| !value[name].is_null());
    present_names.map(|name| ((*name).into(), value[name].clone())).collect()
}

/// Adds to the object `value` the fields of `extra` that it lacks.
pub fn merge_fields(mut value: Value, extra: Object) -> Value {
    if let Some(fields) = value.as_object_mut() {
        for (name, field) in extra {
            fields.entry(name).or_insert(field);
        }
    }
    value
}

/// Sets `target` to `value`, if that is a non-empty string.
pub fn set_if_non_empty(target: &mut String, value: &Value) {
    if !read_text(value).is_empty() {
        read_text(value).clone_into(target);
    }
}

/// Appends `suffix` to the string `target`, which may be null.
pub fn append_text(target: &mut Value, suffix: &str) {
    match target {
        Value::String(text) => text.push_str(suffix),
        _ => *target = suffix.into(),
    }
}

/// Returns a call's arguments as text. The API specifies a string, but some servers send an object.
pub fn read_arguments(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        value => value.to_string(),
    }
}

pub fn read_count(value: &Value) -> u64 {
    value.as_u64().or(value.as_f64().map(|count| count as u64)).unwrap_or(0)
}

/// Sets `body[name][field]`, preserving the other fields that `params` set in `body[name]`.
pub fn set_nested_field(body: &mut Object, name: &str, field: &str, value: Value) {
    let parent = body.entry(name).or_insert(Value::Null);
    if !parent.is_object() {
        *parent = Object::new().into();
    }
    parent[field] = value;
}
