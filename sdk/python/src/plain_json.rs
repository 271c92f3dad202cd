//! Serializes Python's plain JSON types, at a fraction of the cost of a call to pydantic.

use pyo3::{
    prelude::*,
    types::{PyBool, PyDict, PyInt, PyList, PyString},
};
use serde::{Serialize, Serializer, ser::Error};

/// A deeper value may be cyclic, which pydantic reports.
const MAX_DEPTH: usize = 32;

/// Returns `None` unless `value` consists of strings, integers, booleans, `None`, lists and dicts.
/// The text is the same as pydantic's.
#[pyfunction]
pub fn dump_plain_json(value: Bound<PyAny>) -> Option<String> {
    serde_json::to_string(&PlainValue { value, depth: 0 }).ok()
}

struct PlainValue<'py> {
    value: Bound<'py, PyAny>,
    depth: usize,
}

impl Serialize for PlainValue<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (value, depth) = (&self.value, self.depth + 1);
        let nest = |value| PlainValue { value, depth };
        if let Ok(text) = value.cast_exact::<PyString>() {
            serializer.serialize_str(text.to_str().map_err(S::Error::custom)?)
        } else if value.is_exact_instance_of::<PyInt>() {
            serializer.serialize_i64(value.extract().map_err(S::Error::custom)?)
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            serializer.serialize_bool(flag.is_true())
        } else if value.is_none() {
            serializer.serialize_none()
        } else if depth > MAX_DEPTH {
            Err(S::Error::custom("the value is too deep"))
        } else if let Ok(dict) = value.cast_exact::<PyDict>() {
            // serde_json converts an integer or boolean key to a string, as pydantic does.
            serializer.collect_map(dict.iter().map(|(key, value)| (nest(key), nest(value))))
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            serializer.collect_seq(list.iter().map(nest))
        } else {
            Err(S::Error::custom("the type is not plain"))
        }
    }
}
