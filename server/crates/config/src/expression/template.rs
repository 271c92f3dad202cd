//! JSON templates, in whose strings `${…}` is an expression. A string that consists of one
//! expression evaluates to its value, of any type. `$${` is a literal `${`.

use std::borrow::Cow;

use runlog_proto::limits::MAX_PAYLOAD_BYTES;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::Value;

use super::{Expression, References, Scope};

/// Each expression has a cost limit, so this limits the cost of a template.
const MAX_EXPRESSIONS: usize = 256;

#[derive(Debug, Deserialize)]
#[serde(try_from = "Value")]
pub struct Template {
    root: TemplateNode,
    references: References,
}

#[derive(Debug)]
enum TemplateNode {
    Constant(Value),
    Expression(Box<Expression>),
    /// Segments to concatenate.
    Text(Vec<TemplateNode>),
    List(Vec<TemplateNode>),
    Object(Vec<(String, TemplateNode)>),
}

impl TryFrom<Value> for Template {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let mut parser = TemplateParser::default();
        Ok(Self { root: parser.parse_value(value)?, references: parser.references })
    }
}

impl Template {
    pub fn references(&self) -> &References {
        &self.references
    }

    /// The text, if the template is a string without an expression.
    pub fn as_plain_text(&self) -> Option<&str> {
        if let TemplateNode::Constant(Value::String(text)) = &self.root { Some(text) } else { None }
    }

    /// Whether it can evaluate to an object.
    pub fn may_be_object(&self) -> bool {
        matches!(self.root, TemplateNode::Object(_) | TemplateNode::Expression(_))
    }

    pub fn render_value(&self, scope: &Scope) -> Result<Value, String> {
        self.root.render_value(scope, &mut { MAX_PAYLOAD_BYTES })
    }
}

/// Returns a string unchanged, and serializes any other value as JSON.
pub(super) fn to_text(value: Value) -> String {
    if let Value::String(text) = value { text } else { value.to_string() }
}

impl TemplateNode {
    /// `remaining_bytes` is the limit on the total size of further expression results.
    fn render_value(&self, scope: &Scope, remaining_bytes: &mut usize) -> Result<Value, String> {
        match self {
            Self::Constant(value) => Ok(value.clone()),
            Self::Expression(expression) => {
                let value = expression.evaluate_json(scope)?;
                let format_size_error = || format!("the result is over {MAX_PAYLOAD_BYTES} bytes");
                let new_remaining_bytes = remaining_bytes.checked_sub(value.to_string().len());
                *remaining_bytes = new_remaining_bytes
                    .ok_or_else(|| expression.format_error(&format_size_error()))?;
                Ok(value)
            }
            Self::Text(segments) => {
                let texts = segments
                    .iter()
                    .map(|segment| segment.render_value(scope, remaining_bytes).map(to_text));
                texts.collect::<Result<String, _>>().map(Value::String)
            }
            Self::List(items) => {
                items.iter().map(|item| item.render_value(scope, remaining_bytes)).collect()
            }
            Self::Object(fields) => fields
                .iter()
                .map(|(name, field)| Ok((name, field.render_value(scope, remaining_bytes)?)))
                .collect(),
        }
    }
}

#[derive(Default)]
struct TemplateParser {
    references: References,
    expression_count: usize,
}

impl TemplateParser {
    fn parse_value(&mut self, value: Value) -> Result<TemplateNode, String> {
        Ok(match value {
            Value::String(text) => self.parse_text(&text)?,
            Value::Array(items) => TemplateNode::List(
                items.into_iter().map(|item| self.parse_value(item)).collect::<Result<_, _>>()?,
            ),
            Value::Object(fields) => {
                let fields =
                    fields.into_iter().map(|(name, field)| Ok((name, self.parse_value(field)?)));
                TemplateNode::Object(fields.collect::<Result<_, String>>()?)
            }
            constant => TemplateNode::Constant(constant),
        })
    }

    fn parse_text(&mut self, mut rest: &str) -> Result<TemplateNode, String> {
        let mut segments = Vec::new();
        let to_literal =
            |text: String| (!text.is_empty()).then_some(TemplateNode::Constant(text.into()));
        while let Some((prefix, suffix)) = rest.split_once("${") {
            if prefix.ends_with('$') {
                segments.extend(to_literal([prefix, "{"].concat()));
                rest = suffix;
                continue;
            }
            let end = find_closing_brace(suffix)
                .ok_or("a `${` has no `}`; write `$${` for the characters")?;
            segments.extend(to_literal(prefix.into()));
            segments.push(self.parse_expression(&suffix[..end])?);
            rest = &suffix[end + 1..];
        }
        segments.extend(to_literal(rest.into()));
        Ok(if segments.len() == 1 { segments.remove(0) } else { TemplateNode::Text(segments) })
    }

    fn parse_expression(&mut self, source: &str) -> Result<TemplateNode, String> {
        self.expression_count += 1;
        if self.expression_count > MAX_EXPRESSIONS {
            return Err(format!("a template may have {MAX_EXPRESSIONS} expressions, and no more"));
        }
        let expression = Expression::try_from(source.to_owned())?;
        self.references.merge_from(expression.references());
        Ok(TemplateNode::Expression(Box::new(expression)))
    }
}

/// The offset of the first `}` that is not in a string and does not close a map literal.
fn find_closing_brace(source: &str) -> Option<usize> {
    let (mut depth, mut quote, mut bytes) = (0_usize, None, source.bytes().enumerate());
    while let Some((offset, byte)) = bytes.next() {
        match (quote, byte) {
            (Some(_), b'\\') => drop(bytes.next()),
            (Some(opening_quote), _) if byte == opening_quote => quote = None,
            (None, b'"' | b'\'') => quote = Some(byte),
            (None, b'{') => depth += 1,
            (None, b'}') if depth == 0 => return Some(offset),
            (None, b'}') => depth -= 1,
            _ => {}
        }
    }
    None
}

impl JsonSchema for Template {
    fn schema_name() -> Cow<'static, str> {
        "Template".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"description": "Any value. In its strings, ${…} is a CEL expression."})
    }
}
