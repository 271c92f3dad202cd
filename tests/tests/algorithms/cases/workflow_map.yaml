- name: each item is called, and a failed one is null
  simulate: true
  input: {words: [a, bad, c], suffix: "", unused: x}
  agent:
    algorithm: workflow
    nodes:
      - {id: each, over: input.words, max_parallel: 2, on_error: continue, tool: echo, args: {value: "${item}${input.suffix}"}}
      - id: again
        after: [each]
        over: results.each
        on_error: continue
        agent: {algorithm: workflow, output: a, nodes: [{id: a, tool: echo, args: {value: "${task}"}}]}
        input: ${item.upper()}${index}
  value: {each: [a, null, c], again: [A0, null, C2]}
  data:
    runlog.map.started: [{node_id: each, shared: {input: {suffix: ""}}}, {node_id: again, shared: {}}]

- name: one at a time
  agent: {algorithm: workflow, nodes: [{id: m, over: "['x', 'y']", max_parallel: 1, prompt: "${item}"}]}
  script: [{when: x, say: ex}, {when: y, say: why}]
  log: map.started/m map.items/m llm.requested/m:0 llm.completed/m:0 llm.requested/m:1 llm.completed/m:1 map.results/m
  data:
    runlog.map.results: [{node_id: m, offset: 0, seqs: [4, 6], results: [ex, why], failed: []}]

- name: an item is the arguments unless there are others
  agent: {algorithm: workflow, nodes: [{id: m, over: "[{'value': 1}, {'value': 2}]", tool: echo}]}
  value: {m: [1, 2]}

- name: a failed item fails the run by default
  agent: {algorithm: workflow, nodes: [{id: m, over: "['a', 'bad']", tool: echo, args: {value: "${item}"}}]}
  kind: failed
  reason: "node m:1: Simulated"

- name: an empty list
  agent: {algorithm: workflow, nodes: [{id: m, over: "[]", tool: echo}]}
  value: {m: []}

- name: something that is not a list
  agent: {algorithm: workflow, nodes: [{id: m, over: task, tool: echo}]}
  kind: failed
  reason: "node m: ExpressionError: `task`: it must give a list"

- name: too long a list
  agent: {algorithm: workflow, nodes: [{id: m, over: range(100001), tool: echo}]}
  kind: failed
  reason: over the limit of 100000 items

- name: more calls fail at once than one step takes
  simulate: true
  agent:
    algorithm: workflow
    nodes: [{id: m, over: range(300), on_error: continue, tool: echo, args: "${item == 299 ? {'value': 1} : dyn(item)}"}]
    output: "${[size(results.m), results.m.filter(r, r != null)]}"
  value: [300, [1]]

- name: results too large for the run's value are left to the pages, and can still be read
  agent:
    algorithm: workflow
    nodes:
      - {id: big, tool: echo, args: {value: "${range(1000).map(i, 'x').join(range(200).join(''))}"}}
      - {id: m, after: [big], over: range(3), tool: echo, args: {value: "${results.big}"}}
      - {id: n, after: [m], tool: echo, args: {value: "${results.m.map(text, size(text))}"}}
    output: "${results.n}"
  value: [490510, 490510, 490510]

- name: the run's value then has their count
  agent:
    algorithm: workflow
    nodes: [{id: m, over: range(3), tool: echo, args: {value: "${range(1000).join(range(200).join(''))}"}}]
  value: {m: {items: 3, failed: 0, pages: runlog.map.results}}
