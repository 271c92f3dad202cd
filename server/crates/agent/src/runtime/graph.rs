//! Dependency graph validation and traversal.

use std::collections::BTreeMap;

/// Takes each node's id and dependency ids, and returns each node's dependency indexes. The error
/// names a duplicate id, an unknown id or a cycle.
pub fn resolve_dependencies(nodes: &[(&str, Vec<&str>)]) -> Result<Vec<Vec<usize>>, String> {
    let mut index_by_id = BTreeMap::new();
    if let Some((_, (id, _))) =
        nodes.iter().enumerate().find(|(index, (id, _))| index_by_id.insert(*id, *index).is_some())
    {
        return Err(format!("{id:?} occurs twice"));
    }
    let mut edges = Vec::new();
    for (id, dependencies) in nodes {
        let find_index = |dependency_id| {
            let format_unknown_error =
                || format!("{id:?} waits for {dependency_id:?}, which does not exist");
            index_by_id.get(dependency_id).copied().ok_or_else(format_unknown_error)
        };
        let mut dependencies =
            dependencies.iter().map(find_index).collect::<Result<Vec<_>, _>>()?;
        dependencies.sort_unstable();
        dependencies.dedup();
        edges.push(dependencies);
    }
    let mut visited = vec![false; nodes.len()];
    match (0..nodes.len())
        .find_map(|index| find_cycle(index, &edges, &mut Vec::new(), &mut visited))
    {
        Some(cycle) => {
            let ids: Vec<_> = cycle.into_iter().map(|index| nodes[index].0).collect();
            Err(format!("these wait for one another: {}", ids.join(" -> ")))
        }
        None => Ok(edges),
    }
}

fn find_cycle(
    node: usize,
    edges: &[Vec<usize>],
    path: &mut Vec<usize>,
    visited: &mut [bool],
) -> Option<Vec<usize>> {
    if visited[node] {
        return None;
    }
    if let Some(start_index) = path.iter().position(|path_node| *path_node == node) {
        return Some([&path[start_index..], &[node]].concat());
    }
    path.push(node);
    let cycle =
        edges[node].iter().find_map(|dependency| find_cycle(*dependency, edges, path, visited));
    path.pop();
    visited[node] = true;
    cycle
}

/// Returns a mask of the direct and transitive dependencies of `node`.
pub fn find_ancestors(edges: &[Vec<usize>], node: usize) -> Vec<bool> {
    let (mut is_ancestor, mut stack) = (vec![false; edges.len()], edges[node].clone());
    while let Some(node) = stack.pop() {
        if !std::mem::replace(&mut is_ancestor[node], true) {
            stack.extend(&edges[node]);
        }
    }
    is_ancestor
}
