//! Validating deserializers, whose errors report the line of the invalid value.

use std::{collections::BTreeMap, ops::RangeInclusive};

use http::{HeaderName, HeaderValue};
use runlog_common::names::{self, MAX_NAME_BYTES};
use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::Value;
use url::Url;

const YEAR_S: f64 = 365.0 * 86_400.0;

fn deserialize_checked<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
    find_error: impl FnOnce(&T) -> Option<String>,
) -> Result<T, D::Error> {
    let value = T::deserialize(deserializer)?;
    find_error(&value).map_or(Ok(value), |message| Err(D::Error::custom(message)))
}

/// Declares a string type that is valid if `$find_error` returns `None`.
macro_rules! checked_string {
    ($name:ident, $find_error:expr) => {
        #[derive(PartialEq, Eq, PartialOrd, Ord)]
        struct $name(String);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserialize_checked(deserializer, $find_error).map(Self)
            }
        }
    };
}

checked_string!(Name, |name: &String| {
    names::check_name("name", name).is_err().then(|| {
        format!("{name:?} is not a name of 1 to {MAX_NAME_BYTES} letters, digits, `_`, `.` or `-`")
    })
});

// The error omits the value, since a common mistake is to put the key itself here.
checked_string!(Variable, |name: &String| {
    let has_valid_bytes = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    (!has_valid_bytes || name.is_empty())
        .then(|| "expected the name of an environment variable: letters, digits and `_`".into())
});

checked_string!(Header, |name: &String| {
    HeaderName::try_from(name).is_err().then(|| format!("{name:?} is not the name of a header"))
});

checked_string!(HeaderText, |text: &String| {
    HeaderValue::try_from(text).is_err().then(|| "a header cannot hold a control character".into())
});

type StringMap = BTreeMap<String, String>;

/// Treats null as the default value. A key whose entries are all commented out is null.
pub fn deserialize_or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// For a key whose presence enables a feature, even if its value is null.
pub fn deserialize_present<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    deserialize_or_default(deserializer).map(Some)
}

pub fn deserialize_named_map<'de, D, T>(deserializer: D) -> Result<BTreeMap<String, T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    let entries: BTreeMap<Name, T> = deserialize_or_default(deserializer)?;
    Ok(entries.into_iter().map(|(name, value)| (name.0, value)).collect())
}

pub fn deserialize_variable<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    Ok(Option::<Variable>::deserialize(deserializer)?.map(|name| name.0))
}

pub fn deserialize_variables<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<String>, D::Error> {
    Ok(Vec::<Variable>::deserialize(deserializer)?.into_iter().map(|name| name.0).collect())
}

pub fn deserialize_env<'de, D: Deserializer<'de>>(deserializer: D) -> Result<StringMap, D::Error> {
    let entries = BTreeMap::<Variable, String>::deserialize(deserializer)?;
    Ok(entries.into_iter().map(|(name, value)| (name.0, value)).collect())
}

pub fn deserialize_headers<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<StringMap, D::Error> {
    let entries = BTreeMap::<Header, HeaderText>::deserialize(deserializer)?;
    Ok(entries.into_iter().map(|(name, text)| (name.0, text.0)).collect())
}

pub fn deserialize_headers_env<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<StringMap, D::Error> {
    let entries = BTreeMap::<Header, Variable>::deserialize(deserializer)?;
    Ok(entries.into_iter().map(|(name, variable)| (name.0, variable.0)).collect())
}

fn deserialize_seconds_in_range<'de, D: Deserializer<'de>>(
    deserializer: D,
    range: RangeInclusive<f64>,
) -> Result<Option<f64>, D::Error> {
    deserialize_checked(deserializer, |seconds: &Option<f64>| {
        let seconds = seconds.filter(|seconds| !range.contains(seconds))?;
        Some(format!("{seconds} is not between {} and {} seconds", range.start(), range.end()))
    })
}

pub fn deserialize_seconds<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<f64>, D::Error> {
    deserialize_seconds_in_range(deserializer, 0.001..=YEAR_S)
}

pub fn deserialize_lease_seconds<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<f64>, D::Error> {
    deserialize_seconds_in_range(deserializer, 0.1..=YEAR_S)
}

pub fn deserialize_count<'de, D, T>(deserializer: D) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default + PartialEq,
{
    deserialize_checked(deserializer, |count| {
        (*count == Some(T::default())).then(|| "must be at least 1".into())
    })
}

pub fn deserialize_command<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<String>>, D::Error> {
    deserialize_checked(deserializer, |arguments: &Option<Vec<String>>| {
        let has_no_program = arguments.as_ref()?.first().is_none_or(String::is_empty);
        has_no_program.then(|| "a command is a program and its arguments: [sh, tool.sh]".into())
    })
}

pub fn deserialize_url<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    deserialize_checked(deserializer, |url: &Option<String>| {
        let url = Url::parse(url.as_ref()?).ok();
        match url.filter(|url| matches!(url.scheme(), "http" | "https")) {
            None => Some("expected an address that begins with http:// or https://".into()),
            Some(url) if url.password().is_some() => {
                Some("an address cannot hold a password: use api_key_env or headers_env".into())
            }
            Some(_) => None,
        }
    })
}

pub fn deserialize_schema<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Value>, D::Error> {
    deserialize_checked(deserializer, |schema: &Option<Value>| match schema.as_ref()? {
        schema @ Value::Object(_) => crate::json_schema::Schema::compile(schema)
            .err()
            .map(|error| format!("not a JSON Schema: {error}")),
        _ => Some("expected a JSON Schema, such as {type: object}".into()),
    })
}

pub fn deserialize_required_url<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<String, D::Error> {
    deserialize_url(deserializer)?.ok_or_else(|| D::Error::missing_field("url"))
}

pub fn deserialize_required_variable<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<String, D::Error> {
    Ok(Variable::deserialize(deserializer)?.0)
}
