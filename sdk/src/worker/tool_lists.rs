//! The tool lists that the server has sent, and that its later model tasks refer to by number.

use std::{mem, sync::Arc};

use crate::{model::ToolSpec, v1};

/// A list, or the reason why it cannot be used.
pub(super) type ToolList = Result<Arc<[ToolSpec]>, String>;

#[derive(Default)]
pub(super) struct ToolLists(Vec<ToolList>);

impl ToolLists {
    /// Stores the list that `task` carries, and returns the one that it refers to.
    pub fn resolve_list(&mut self, task: &mut v1::Task) -> Option<ToolList> {
        let Some(v1::task::Kind::Model(model)) = &mut task.kind else { return None };
        let index = model.tool_list_number.checked_sub(1)? as usize;
        if !model.tool_list.is_empty() && index <= self.0.len() {
            let list = serde_json::from_str(&mem::take(&mut model.tool_list));
            self.0.truncate(index);
            self.0.push(list.map_err(|error| format!("tool_list: {error}")));
        }
        let build_missing_error = || Err(format!("tool list {} was never sent", index + 1));
        Some(self.0.get(index).cloned().unwrap_or_else(build_missing_error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_replaces_those_with_the_same_or_a_higher_number() {
        let mut lists = ToolLists::default();
        let mut resolve_name = |tool_list_number, tool_list: &str| {
            let model =
                v1::ModelTask { tool_list_number, tool_list: tool_list.into(), ..<_>::default() };
            let mut task = v1::Task { kind: Some(v1::task::Kind::Model(model)), ..<_>::default() };
            lists.resolve_list(&mut task).map(|list| list.map(|tools| tools[0].name.clone()))
        };
        assert_eq!(resolve_name(0, ""), None);
        assert_eq!(resolve_name(1, r#"[{"name":"a"}]"#), Some(Ok("a".into())));
        assert_eq!(resolve_name(2, r#"[{"name":"b"}]"#), Some(Ok("b".into())));
        assert_eq!(resolve_name(1, ""), Some(Ok("a".into())));
        assert_eq!(resolve_name(1, r#"[{"name":"c"}]"#), Some(Ok("c".into())));
        assert_eq!(resolve_name(2, ""), Some(Err("tool list 2 was never sent".into())));
    }
}
