//! A transition's events are too short to compress well alone, so they are compressed with a
//! dictionary of common strings.

use bytes::Bytes;
use lz4_flex::block::{
    DecompressError, compress_prepend_size_with_dict, decompress_size_prepended_with_dict,
};

/// Part of the store format: text may be prepended, but existing text must not change. Data that
/// was compressed with a suffix of the dictionary, or with none, still decompresses correctly.
const DICTIONARY: &str = concat!(
    r#"aaa.run.startedaaa.run.completedaaa.llm.deltaaaa.llm.requestedaaa.llm.completed"#,
    r#"aaa.tool.requestedaaa.tool.startedaaa.tool.completedalgorithmengineInline:attempt:1:result"#,
    r#"{"algo":"tool_loop","input":{"task":"","parent":null,"run_tag":null,"budget":{"max_steps":"#,
    r#"null,"max_tokens":null,"max_cost":null,"deadline_s":null},"agent":"","definition":""#,
    r#"{"kind":"success","value":{"text":"{"request":{"model":"","messages":[],"tools":,"#,
    r#""response_schema":null,"params":{},"stream":false,"resume":null},"tag":"main","conv":"#,
    r#"{"prev":"rl_","delta":[{"role":"tool","content":"","tool_calls":[],"tool_call_id":"call_rl_"#,
    r#"{"tag":"main","response":{"message":{"role":"assistant","content":null,"tool_calls":[{"id":"#,
    r#""call_rl_","name":"","arguments":{"},"raw_arguments":null}],"tool_call_id":null,"name":null},"#,
    r#""usage":{"prompt_tokens":0,"completion_tokens":0,"total_tokens":0,"cached_tokens":0},"cost":"#,
    r#"null,"model":"","finish_reason":"tool_calls"},{"call_id":"call_rl_","attempt":1,"worker":"","#,
    r#""idempotency_key":"","result":""#,
);

pub fn compress(bytes: &[u8]) -> Bytes {
    compress_prepend_size_with_dict(bytes, DICTIONARY.as_bytes()).into()
}

pub fn decompress(bytes: &[u8]) -> Result<Vec<u8>, DecompressError> {
    decompress_size_prepended_with_dict(bytes, DICTIONARY.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_2_dictionary_is_unchanged() {
        const FORMAT_2_LENGTH: usize = 998;
        let format_2_dictionary = &DICTIONARY[DICTIONARY.len() - FORMAT_2_LENGTH..];
        assert_eq!(runlog_proto::ids::stable_id("", &[format_2_dictionary], 13), "5S4A81QHTGX8F");
    }
}
