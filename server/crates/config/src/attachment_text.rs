//! The text in an attachment, for guards and redaction.

use base64::{Engine as _, prelude::BASE64_STANDARD};

/// Decodes base64 `data` if it is text: UTF-8 whatever `media_type` says, or any `text/*`. A PDF
/// is binary even if all its bytes are ASCII, since it contains byte offsets.
pub fn decode_text(media_type: &str, data: &str) -> Option<String> {
    if ["image/", "audio/"].iter().any(|family| media_type.starts_with(family))
        && !media_type.ends_with("+xml")
    {
        return None;
    }
    let bytes = BASE64_STANDARD.decode(data).ok().filter(|bytes| !bytes.starts_with(b"%PDF-"))?;
    let bytes = match String::from_utf8(bytes) {
        Ok(text) => return Some(text),
        Err(error) => error.into_bytes(),
    };
    let decode_utf16 = |bytes: &[u8], read_unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(read_unit).collect();
        String::from_utf16_lossy(&units)
    };
    media_type.starts_with("text/").then(|| match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        latin1 => latin1.iter().copied().map(char::from).collect(),
    })
}

pub fn encode_text(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decodes_text_but_not_binary_data() {
        for (media_type, bytes, expected) in [
            ("application/octet-stream", &b"caf\xc3\xa9"[..], Some("café")),
            ("text/csv", b"caf\xe9", Some("café")),
            ("text/plain", b"\xff\xfeh\0i\0", Some("hi")),
            ("application/zip", b"PK\x03\xff", None),
            ("application/pdf", b"%PDF-1.7", None),
            ("image/gif", b"GIF89a", None),
        ] {
            let text = decode_text(media_type, &BASE64_STANDARD.encode(bytes));
            assert_eq!(text.as_deref(), expected, "{media_type}");
        }
    }
}
