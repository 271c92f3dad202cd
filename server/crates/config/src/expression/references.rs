//! The variables and fields that an expression references, so that only those are loaded.

use std::collections::BTreeMap;

use cel::{
    IdedExpr,
    common::ast::{EntryExpr, Expr, LiteralValue, operators},
};
use runlog_common::error::{Error, Result};
use serde_json::Value;

use super::Scope;

/// These are values in CEL, as in `type(x) == string`.
const TYPE_NAMES: [&str; 9] =
    ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "uint"];
/// The interpreter recurses. A chain such as `a + b + c` is deep too.
const MAX_TREE_DEPTH: usize = 64;

/// A tree of referenced names: variables at the root, and fields below.
#[derive(Clone, Debug, Default)]
pub struct References {
    /// Whether the entire value is used, in addition to any fields in `children`.
    pub uses_whole_value: bool,
    pub children: BTreeMap<String, References>,
}

impl References {
    /// Returns the references of `expression` and its depth.
    pub(super) fn from_expression(expression: &IdedExpr) -> Result<(Self, usize), String> {
        let mut tree = Self::default();
        let depth = tree.collect_references(expression, 0)?;
        let cel_references = expression.references();
        tree.children
            .retain(|name, _| cel_references.has_variable(name) && !TYPE_NAMES.contains(&&**name));
        Ok((tree, depth))
    }

    fn collect_references(&mut self, node: &IdedExpr, depth: usize) -> Result<usize, String> {
        if depth > MAX_TREE_DEPTH {
            return Err(format!("it is more than {MAX_TREE_DEPTH} operations deep"));
        }
        let (mut root, mut path) = (node, Vec::new());
        while let Some((operand, field)) =
            parse_field_access(root).filter(|_| path.len() < MAX_TREE_DEPTH)
        {
            root = operand;
            path.push(field);
        }
        let depth = depth + path.len() + 1;
        let operands: Vec<&IdedExpr> = match &root.expr {
            Expr::Ident(name) => {
                let names =
                    [name.trim_start_matches('.')].into_iter().chain(path.into_iter().rev());
                names
                    .fold(self, |references, name| {
                        references.children.entry(name.into()).or_default()
                    })
                    .uses_whole_value = true;
                return Ok(depth);
            }
            Expr::Select(select) => vec![&select.operand],
            Expr::Call(call) => call.target.as_deref().into_iter().chain(&call.args).collect(),
            Expr::Comprehension(comprehension) => {
                vec![
                    &comprehension.iter_range,
                    &comprehension.accu_init,
                    &comprehension.loop_step,
                    &comprehension.result,
                ]
            }
            Expr::List(list) => list.elements.iter().collect(),
            Expr::Map(map) => (map.entries.iter())
                .flat_map(|entry| match &entry.expr {
                    EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
                    EntryExpr::StructField(field) => vec![&field.value],
                })
                .collect(),
            Expr::Struct(_) => return Err("there are no message types: write a map".into()),
            Expr::Literal(_) | Expr::Unspecified => Vec::new(),
        };
        operands.into_iter().try_fold(depth, |max_depth, operand| {
            Ok(max_depth.max(self.collect_references(operand, depth)?))
        })
    }

    pub fn merge_from(&mut self, other: &Self) {
        self.uses_whole_value |= other.uses_whole_value;
        for (name, child) in &other.children {
            self.children.entry(name.clone()).or_default().merge_from(child);
        }
    }

    /// Rejects any variable that is not in `allowed_variables`.
    pub fn check_variables(&self, path: &str, allowed_variables: &[&str]) -> Result<()> {
        match self.children.keys().find(|name| !allowed_variables.contains(&name.as_str())) {
            Some(name) => Err(Error::invalid(
                path,
                format_args!(
                    "there is no variable `{name}` here, only: {}",
                    allowed_variables.join(", ")
                ),
            )),
            None => Ok(()),
        }
    }

    /// Copies the referenced parts of `scope`.
    pub fn project_scope(&self, scope: &Scope) -> Scope {
        let project_field = |(name, references): (&String, &Self)| {
            let value = match scope.get(name)? {
                Value::Object(fields) if !references.uses_whole_value => {
                    Value::Object(references.project_scope(fields))
                }
                whole_value => whole_value.clone(),
            };
            Some((name.clone(), value))
        };
        self.children.iter().filter_map(project_field).collect()
    }
}

/// The operand and the field of `a.b`, `a.?b` or `a["b"]`.
fn parse_field_access(node: &IdedExpr) -> Option<(&IdedExpr, &str)> {
    const FIELD_OPERATORS: [&str; 3] =
        [operators::INDEX, operators::OPT_INDEX, operators::OPT_SELECT];
    match &node.expr {
        Expr::Select(select) => Some((&select.operand, &select.field)),
        Expr::Call(call) if FIELD_OPERATORS.contains(&call.func_name.as_str()) => {
            match &call.args[..] {
                [operand, IdedExpr { expr: Expr::Literal(LiteralValue::String(name)), .. }] => {
                    Some((operand, name.inner()))
                }
                _ => None,
            }
        }
        _ => None,
    }
}
