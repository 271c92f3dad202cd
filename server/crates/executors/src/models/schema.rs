//! Converts JSON Schemas to the forms that providers accept.

use serde_json::{Value, json};

use super::fields::{Object, read_array};

/// Keywords whose values are maps of schemas, lists of schemas, and one schema.
const MAP_KEYWORDS: [&str; 3] = ["properties", "$defs", "definitions"];
const LIST_KEYWORDS: [&str; 1] = ["anyOf"];
const SINGLE_SCHEMA_KEYWORDS: [&str; 1] = ["items"];
/// The other keywords that every provider can enforce while it decodes.
const ENFORCEABLE_KEYWORDS: [&str; 8] =
    ["type", "enum", "const", "$ref", "required", "additionalProperties", "description", "title"];

/// Builds the fields of OpenAI's `json_schema` format. OpenAI rejects strict mode for a schema with
/// optional or additional properties, so such a schema is sent as non-strict.
pub fn build_openai_format(schema: Value) -> Value {
    let has_plain_root = schema["type"] == "object" && schema.get("anyOf").is_none();
    let is_enforceable =
        to_enforceable_schema(&schema).is_some_and(|converted_schema| converted_schema == schema);
    let is_strict = has_plain_root && is_enforceable && has_only_required_properties(&schema);
    json!({"name": "output", "strict": is_strict, "schema": schema})
}

fn has_only_required_properties(schema: &Value) -> bool {
    let required = read_array(&schema["required"]);
    let mut names = schema["properties"].as_object().into_iter().flat_map(Object::keys);
    let map_schemas =
        MAP_KEYWORDS.iter().filter_map(|key| schema[key].as_object()).flat_map(Object::values);
    let list_schemas = LIST_KEYWORDS.iter().filter_map(|key| schema[key].as_array()).flatten();
    let single_schemas = SINGLE_SCHEMA_KEYWORDS.iter().filter_map(|key| schema.get(key));
    names.all(|name| required.iter().any(|required| required == name))
        && map_schemas.chain(list_schemas).chain(single_schemas).all(has_only_required_properties)
}

/// Returns `schema` with `additionalProperties: false` on its objects, and unenforceable keywords
/// moved into descriptions. Returns `None` if it allows any value or any object key, which a closed
/// schema cannot express.
pub fn to_enforceable_schema(schema: &Value) -> Option<Value> {
    ["type", "enum", "const", "$ref", "anyOf"].iter().find_map(|key| schema.get(key))?;
    let (mut enforced_keywords, mut unenforced_keywords) = (Object::new(), Object::new());
    for (key, value) in schema.as_object()? {
        let value = match key.as_str() {
            key if MAP_KEYWORDS.contains(&key) => {
                let entries = value.as_object()?.iter();
                entries
                    .map(|(name, subschema)| Some((name, to_enforceable_schema(subschema)?)))
                    .collect::<Option<_>>()?
            }
            key if LIST_KEYWORDS.contains(&key) => {
                value.as_array()?.iter().map(to_enforceable_schema).collect::<Option<_>>()?
            }
            key if SINGLE_SCHEMA_KEYWORDS.contains(&key) => to_enforceable_schema(value)?,
            key if ENFORCEABLE_KEYWORDS.contains(&key) => value.clone(),
            _ => {
                unenforced_keywords.insert(key.clone(), value.clone());
                continue;
            }
        };
        enforced_keywords.insert(key.clone(), value);
    }
    let types = schema["type"].to_string();
    if types.contains("object") {
        schema.get("properties")?;
        (*enforced_keywords.entry("additionalProperties").or_insert(false.into()) == false)
            .then_some(())?;
    }
    if types.contains("array") {
        schema.get("items")?;
    }
    if !unenforced_keywords.is_empty() {
        let description = schema["description"].as_str().unwrap_or_default();
        let description = format!("{description} {}", Value::from(unenforced_keywords));
        enforced_keywords.insert("description".into(), description.trim().into());
    }
    Some(enforced_keywords.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_object_schema(properties: Value, required: &[&str]) -> Value {
        json!({"type": "object", "properties": properties, "required": required,
               "additionalProperties": false})
    }

    #[test]
    fn only_closed_schema_is_strict() {
        let number = json!({"n": {"type": "number"}});
        let build_list_schema =
            |items| build_object_schema(json!({"a": {"type": "array", "items": items}}), &["a"]);
        for (schema, expected) in [
            (build_list_schema(build_object_schema(number.clone(), &["n"])), true),
            (build_list_schema(build_object_schema(number.clone(), &[])), false),
            (build_list_schema(json!({"type": "object"})), false),
            (json!({"anyOf": [build_object_schema(number.clone(), &["n"])]}), false),
            (json!({"type": "object", "properties": number, "required": ["n"]}), false),
        ] {
            assert_eq!(build_openai_format(schema.clone())["strict"], expected, "{schema}");
        }
    }

    #[test]
    fn unenforceable_keywords_move_to_description() {
        let open_schema = json!({"type": "object", "required": ["n"],
                          "properties": {"n": {"type": "number", "minimum": 0}}});
        let expected_properties =
            json!({"n": {"type": "number", "description": r#"{"minimum":0}"#}});
        assert_eq!(
            to_enforceable_schema(&open_schema),
            Some(build_object_schema(expected_properties, &["n"]))
        );
        assert_eq!(to_enforceable_schema(&build_object_schema(json!({"free": {}}), &[])), None);
    }
}
