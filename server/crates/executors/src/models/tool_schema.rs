//! Converts a tool's schema to the form that all providers accept: a plain object with properties
//! at its root. The result may accept more values than the original, against which the engine
//! validates the arguments.

use std::collections::HashSet;

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::fields::{Object, merge_fields, read_array, read_text};

const COMBINATORS: [&str; 3] = ["allOf", "anyOf", "oneOf"];
/// The other keywords that Anthropic or OpenAI rejects at the root.
const UNSUPPORTED_ROOT_KEYWORDS: [&str; 7] = ["$ref", "enum", "const", "not", "if", "then", "else"];
/// Bounds the recursion through a chain of references.
const MAX_DEPTH: usize = 32;

pub fn flatten_root(schema: Value) -> Value {
    let is_present = |key: &&str| schema.get(key).is_some();
    let unsupported_keywords =
        Vec::from_iter(COMBINATORS.into_iter().chain(UNSUPPORTED_ROOT_KEYWORDS).filter(is_present));
    let mut root = match schema {
        _ if !unsupported_keywords.is_empty() => merge_branches(&schema, &unsupported_keywords),
        Value::Object(root) => root,
        _ => Object::new(),
    };
    root.insert("type".into(), "object".into());
    root.entry("properties").or_insert(json!({}));
    root.into()
}

fn merge_branches(schema: &Value, unsupported_keywords: &[&str]) -> Object {
    let mut collector = PropertyCollector {
        root: schema,
        properties: IndexMap::new(),
        visited_references: HashSet::new(),
    };
    let required_names = collector.collect_properties(schema, 0);
    let properties = collector.properties.into_iter().map(|(name, variants)| {
        let variants = Vec::from_iter(variants);
        (
            name,
            if let [variant] = variants[..] { variant.clone() } else { json!({"anyOf": variants}) },
        )
    });
    let mut root = schema.clone();
    root["properties"] = properties.collect();
    root["required"] = required_names.into_iter().collect();
    let mut root: Object = serde_json::from_value(root).unwrap_or_default();
    let removed_keywords =
        unsupported_keywords.iter().filter_map(|key| root.shift_remove_entry(*key));
    let removed_keywords = Value::from(Object::from_iter(removed_keywords));
    let mut root = Value::from(root);
    // If `$ref` was the only unsupported keyword, the properties already describe it fully.
    if unsupported_keywords != ["$ref"] {
        let description = read_text(&schema["description"]);
        let description =
            format!("{description} The arguments must also match: {removed_keywords}");
        root["description"] = description.trim_start().into();
    }
    repair_references(&mut root, &removed_keywords);
    serde_json::from_value(root).unwrap_or_default()
}

struct PropertyCollector<'a> {
    root: &'a Value,
    /// Each property's schemas, from all the branches.
    properties: IndexMap<&'a str, IndexSet<&'a Value>>,
    /// The references that have been followed.
    visited_references: HashSet<&'a str>,
}

impl<'a> PropertyCollector<'a> {
    /// Adds the properties of `schema`, and returns the names that every valid value has.
    fn collect_properties(&mut self, schema: &'a Value, depth: usize) -> IndexSet<&'a str> {
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            self.properties.entry(name).or_default().insert(property);
        }
        let mut required_names =
            IndexSet::from_iter(read_array(&schema["required"]).iter().filter_map(Value::as_str));
        if depth == MAX_DEPTH {
            return required_names;
        }
        let pointer = read_text(&schema["$ref"]).strip_prefix('#');
        let pointer = pointer.filter(|pointer| self.visited_references.insert(pointer));
        let target = pointer.and_then(|pointer| self.root.pointer(pointer));
        for part in read_array(&schema["allOf"]).iter().chain(target) {
            required_names.extend(self.collect_properties(part, depth + 1));
        }
        for key in ["anyOf", "oneOf"] {
            let branches = read_array(&schema[key])
                .iter()
                .map(|branch| self.collect_properties(branch, depth + 1));
            required_names.extend(
                branches
                    .reduce(|common_names, branch_names| &common_names & &branch_names)
                    .unwrap_or_default(),
            );
        }
        for branch in ["then", "else"].into_iter().filter_map(|key| schema.get(key)) {
            self.collect_properties(branch, depth + 1);
        }
        required_names
    }
}

/// Keeps references such as `#/anyOf/0/properties/id` valid, by moving their targets to `$defs`.
fn repair_references(root: &mut Value, removed_keywords: &Value) {
    let mut branches = Object::new();
    for key in COMBINATORS {
        let indexed_branches = read_array(&removed_keywords[key]).iter().enumerate();
        branches.extend(
            indexed_branches.map(|(index, branch)| (format!("{key}_{index}"), branch.clone())),
        );
    }
    if redirect_references(root)
        && let Some(root) = root.as_object_mut()
    {
        let mut branches = Value::from(branches);
        redirect_references(&mut branches);
        let existing_definitions =
            root.get("$defs").and_then(Value::as_object).cloned().unwrap_or_default();
        root.insert("$defs".into(), merge_fields(branches, existing_definitions));
    }
}

/// Returns whether any reference pointed into a combinator of the root.
fn redirect_references(value: &mut Value) -> bool {
    let mut is_changed = false;
    if let Some(Value::String(reference)) = value.get_mut("$ref") {
        for key in COMBINATORS {
            if let Some(rest) = reference.strip_prefix(&format!("#/{key}/")) {
                (*reference, is_changed) = (format!("#/$defs/{key}_{rest}"), true);
            }
        }
    }
    let mut redirect = |child| is_changed |= redirect_references(child);
    match value {
        Value::Object(fields) => fields.values_mut().for_each(&mut redirect),
        Value::Array(items) => items.iter_mut().for_each(&mut redirect),
        _ => {}
    }
    is_changed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flattened_schema_has_plain_root_and_accepts_originally_valid_values() {
        let build_branch = |kind: &str, name: &str, schema: Value| json!({"properties": {"kind": {"const": kind}, name: schema}, "required": ["kind", name]});
        let by_id = build_branch("id", "id", json!({"type": "integer"}));
        let by_name = build_branch("name", "name", json!({"type": "string"}));
        let by_parent =
            build_branch("parent", "parent", json!({"$ref": "#/anyOf/0/properties/id"}));
        let definitions = json!({"id": by_id, "loop": {"anyOf": [{"$ref": "#/$defs/id"}]}});
        for original in [
            json!({"anyOf": [by_id, by_name]}),
            json!({"anyOf": [by_id, by_parent]}),
            json!({"type": ["object", "null"], "oneOf": [by_name, {"$ref": "#/$defs/id"}], "$defs": definitions}),
            json!({"allOf": [by_id], "not": {"required": ["name"]}}),
            json!({"$ref": "#/$defs/loop", "$defs": definitions}),
        ] {
            let flattened_schema = flatten_root(original.clone());
            assert_eq!(flattened_schema["type"], "object");
            assert!(
                COMBINATORS
                    .iter()
                    .chain(&UNSUPPORTED_ROOT_KEYWORDS)
                    .all(|key| flattened_schema.get(key).is_none()),
                "{flattened_schema}"
            );
            let validator = jsonschema::validator_for(&flattened_schema).unwrap();
            assert!(validator.is_valid(&json!({"kind": "id", "id": 1})), "{flattened_schema}");
            for invalid_value in
                [json!({"id": 1}), json!({"kind": "id", "id": "x"}), json!({"kind": "x"})]
            {
                assert!(
                    !validator.is_valid(&invalid_value),
                    "{flattened_schema} accepts {invalid_value}"
                );
            }
        }
    }

    #[test]
    fn flattening_terminates_on_reference_cycle() {
        let flattened_schema =
            flatten_root(json!({"anyOf": [{"$ref": "#"}, {"properties": {"a": {}}}]}));
        assert_eq!(flattened_schema["properties"], json!({"a": {}}));
    }
}
