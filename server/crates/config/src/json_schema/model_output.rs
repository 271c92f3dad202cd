//! Extraction of JSON from a model's reply.

use runlog_proto::Json;

/// Strips a code fence that wraps all of `text`. Otherwise returns `text` unchanged.
pub fn strip_code_fence(text: &str) -> &str {
    let fenced_text = text.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    let body =
        fenced_text.and_then(|fenced_text| fenced_text.split_once('\n')).map(|(_, body)| body);
    // A fence in the middle closes the first, so the outer two are not a pair.
    let is_one_block = |body: &&str| !body.lines().any(|line| line.starts_with("```"));
    body.filter(is_one_block).map_or(text, str::trim_end)
}

/// The JSON object in `text`, which may be fenced or have prose around it.
pub fn extract_object(text: &str) -> Result<Json, String> {
    let text = strip_code_fence(text);
    let span = text.find('{').zip(text.rfind('}')).and_then(|(start, end)| text.get(start..=end));
    let json = Json::parse(text).or_else(|error| span.map_or(Err(error), Json::parse));
    let json = json.map_err(|error| error.to_string())?;
    if json.is_object() { Ok(json) } else { Err("not a JSON object".into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strips_only_fence_that_wraps_entire_text() {
        assert_eq!(strip_code_fence("```python\r\n  x = 1\r\n```\n"), "  x = 1");
        for text in ["See:\n```\nx\n```", "```\na\n```\nand\n```\nb\n```", "```", "plain"] {
            assert_eq!(strip_code_fence(text), text);
        }
    }

    #[test]
    fn extracts_object_from_prose_and_rejects_non_objects() {
        for text in ["{\"a\": 1}", "```json\n{\"a\": 1}\n```", "Sure! {\"a\": 1} Anything else?"] {
            assert_eq!(extract_object(text).unwrap().as_str(), r#"{"a":1}"#);
        }
        for text in ["", "[{\"a\": 1}]", "} {", "{\"a\": "] {
            assert!(extract_object(text).is_err(), "{text}");
        }
    }
}
