use super::*;
use crate::yaml;

fn build_redactor(config: &str) -> Result<Redactor> {
    Redactor::new(&yaml::parse(config).unwrap())
}

#[test]
fn redaction_skips_false_positives_and_is_idempotent() {
    let redactor = build_redactor("{patterns: {code: '[A-Z]{8}'}}").unwrap();
    let token_suffix = "a1b2c3d4e5f6g7h8i9j0k1l2m3n4o5p6";
    for (text, expected) in [
        ("to a.b+c@mail.example.org, not a@b", "to [REDACTED:email], not a@b"),
        ("no. 123 4111 1111 1111 1111 737, 12/27", "no. 123 [REDACTED:card] 737, 12/27"),
        ("卡3782-822463-10005号", "卡[REDACTED:card]号"),
        ("4111111111111112 1700000000004", "4111111111111112 1700000000004"),
        ("078-05-1120 666-05-1120 900-05-1120", "[REDACTED:ssn] 666-05-1120 900-05-1120"),
        (
            &format!("sk-{token_suffix} ghp_{token_suffix} sk-1"),
            "[REDACTED:secret] [REDACTED:secret] sk-1",
        ),
        (
            &format!("eyJa.b-c.d_e BEARER {token_suffix}== bearer of"),
            "[REDACTED:jwt] [REDACTED:bearer] bearer of",
        ),
        (
            "ABCDEFGH [REDACTED] [REDACTED:078-05-1120]",
            "[REDACTED:code] [REDACTED] [[REDACTED:code]:[REDACTED:ssn]]",
        ),
    ] {
        let mut text = text.to_owned();
        for _ in 0..2 {
            redactor.redact_text(&mut text);
            assert_eq!(text, expected);
        }
    }
}

#[test]
fn json_redaction_changes_only_secrets() {
    let redactor = build_redactor(
        "{keys: [Home-Address], except: [session_id], patterns: {zip: '\\b1234\\b'}}",
    )
    .unwrap();
    let unchanged_cases = [
        r#"{"n":12345678901234567890.10,"score":0.4242424242424242,"otp":null,"tokens":"t","session_id":"s","user":"a@b.co"}"#,
        r#"{"text":"{ \"a\": [1] }","usage":{"prompt_tokens":1234},"delay_ms":1234}"#,
        r#"{"properties":{"password":{"type":"string"}}}"#,
        r#"[{"type":"file","media_type":"a/b","data":"+AKIAABCDEFGHIJKLMNOP+"}]"#,
    ];
    let redacted_cases = [
        (
            r#"[{"API_Key":{"a":1},"homeAddress":["x"]}]"#,
            r#"[{"API_Key":"[REDACTED]","homeAddress":"[REDACTED]"}]"#,
        ),
        (r#"{"properties":{"token":"t"}}"#, r#"{"properties":{"token":"[REDACTED]"}}"#),
        (
            r#"{"a":{"user":"a\u0040b.co"},"b":"\ud800"}"#,
            r#"{"a":{"user":"[REDACTED:email]"},"b":"[REDACTED]"}"#,
        ),
        (r#"{"a@b.co":1,"c@b.co":2}"#, r#"{"[REDACTED:email]#0":1,"[REDACTED:email]#1":2}"#),
        (
            r#"{"pin":1,"a":4242424242424242,"size":4.242424242424242e15,"b":1234}"#,
            r#"{"pin":"[REDACTED]","a":"[REDACTED:card]","size":"[REDACTED:card]","b":"[REDACTED:zip]"}"#,
        ),
        (r#""{\"password\": \"x\"}""#, r#""{\"password\":\"[REDACTED]\"}""#),
        (r#""got \"card:\\n4242424242424242\"""#, r#""got \"card:\\n[REDACTED:card]\"""#),
        (
            r#"{"type":"file","media_type":"text/plain","data":"YUBiLmNv"}"#,
            r#"{"type":"file","media_type":"text/plain","data":"W1JFREFDVEVEOmVtYWlsXQ=="}"#,
        ),
        (r#"{"a":"a@b.co","a":1}"#, r#"{"a":1}"#),
        (r#"{"opaque":{"provider":"p","data":["a@b.co"]}}"#, r#"{"opaque":null}"#),
    ];
    for (json, expected) in
        unchanged_cases.map(|json| (json, json)).into_iter().chain(redacted_cases)
    {
        for json in [json, expected] {
            assert_eq!(redactor.redact_json(&Json::parse(json).unwrap(), &["user"]), expected);
        }
    }
}

#[test]
fn error_names_invalid_setting() {
    for (config, expected_error) in [
        ("{except: [mail]}", "except: \"mail\" is not"),
        ("{patterns: {open: '('}}", "open: regex parse error"),
        ("{patterns: {any: 'x*'}}", "any: it matches empty text"),
    ] {
        assert!(
            build_redactor(config).err().unwrap().to_string().starts_with(expected_error),
            "{config}"
        );
    }
}
