- name: an unknown algorithm
  agent: {algorithm: planner}
  refused: '"planner" is not one of tool_loop, react'
- name: an unknown field names its line
  agent: "name: main\nalgorithm: workflow\nnodes:\n  - id: a\n    tol: echo\n"
  refused: line 5
- name: a bad expression names its line
  agent: "name: main\nalgorithm: workflow\nnodes:\n  - id: a\n    tool: echo\n    when: 1 +\n"
  refused: line 6
- name: an unknown field of an inline agent
  agent: {algorithm: router, routes: {a: {algorithm: workflow, nodes: [{id: a, tol: echo}]}}}
  refused: "in the inline agent: nodes[0].tol: unknown field"
- name: an unknown function
  agent: {algorithm: self_consistency, extract: reply.strip()}
  refused: no function `strip`
- name: an unknown variable
  agent: {algorithm: workflow, nodes: [{id: a, tool: echo, args: {value: "${item}"}}]}
  refused: "nodes.a: there is no variable `item` here"
- name: an unknown agent
  agent: {algorithm: plan_and_execute, executor: {algorithm: router, routes: {a: nobody}}}
  refused: 'executor: routes.a: there is no agent "nobody"'
- name: an agent that contains itself
  others: [{name: main}, {name: middle, algorithm: supervisor, workers: {w: main}}]
  agent: {algorithm: router, routes: {a: middle}}
  refused: 'routes.a: workers.w: the agent "main" would contain itself'
- name: an unknown validator
  agent: {algorithm: generate_test_repair, validator: is_43}
  refused: there is no validator "is_43"
- name: another tenant's validator
  agent: {algorithm: generate_test_repair, validator: theirs}
  refused: there is no validator "theirs"
- name: an unknown default route
  agent: {algorithm: router, routes: {a: {}}, default: b}
  refused: 'default: there is no route "b"'
- name: no routes
  agent: {algorithm: router, routes: {}}
  refused: "the number of routes: 0 is not from 1"
- name: too many samples
  agent: {algorithm: self_consistency, n: 101}
  refused: "n: 101 is not from 1 to 100"
- name: a tool that shadows a worker
  agent: {algorithm: supervisor, workers: {w: {}}, extra_tools: [delegate_w]}
  refused: extra_tools

- name: a cycle of nodes
  agent: {algorithm: workflow, nodes: [{id: a, tool: echo, after: [b]}, {id: b, tool: echo, after: [a]}]}
  refused: "nodes: these wait for one another: a -> b -> a"
- name: a repeated node
  agent: {algorithm: workflow, nodes: [{id: a, tool: echo}, {id: a, tool: echo}]}
  refused: '"a" occurs twice'
- name: an unknown node
  agent: {algorithm: workflow, nodes: [{id: a, tool: echo, after: [b]}]}
  refused: '"a" waits for "b", which does not exist'
- name: a result that may not be there yet
  agent: {algorithm: workflow, nodes: [{id: a, tool: echo}, {id: b, tool: echo, when: "results['a'] > 1"}]}
  refused: 'nodes.b.when: it reads the result of "a", so add that to `after`'
- name: a node of two kinds
  agent: {algorithm: workflow, nodes: [{id: a, tool: echo, prompt: x}]}
  refused: "nodes.a: give one of"
- name: arguments that are text
  agent: {algorithm: workflow, nodes: [{id: a, tool: echo, args: input}]}
  refused: "nodes.a: `args` must be a mapping"
- name: an unknown output
  agent: {algorithm: workflow, nodes: [], output: a}
  refused: 'output: there is no node "a"'

- name: an unknown initial state
  agent: {algorithm: fsm, initial: a, terminal: [b]}
  refused: 'initial: there is no state "a"'
- name: an unknown target
  agent: {algorithm: fsm, initial: a, terminal: [b], transitions: {a: {go: [{to: c}]}}}
  refused: 'transitions.a.go: there is no state "c"'
- name: an action of an unknown state
  agent: {algorithm: fsm, initial: a, terminal: [a], on_enter: {c: {tool: echo}}}
  refused: 'on_enter.c: there is no state "c"'
- name: a way out of a terminal state
  agent: {algorithm: fsm, initial: a, terminal: [a], timeouts: {a: {after_s: 1, to: a}}}
  refused: 'terminal: "a" has a transition or a timeout'
- name: a timeout of no time
  agent: {algorithm: fsm, initial: a, terminal: [b], timeouts: {a: {after_s: 0, to: b}}}
  refused: timeouts.a.after_s
- name: a forged event
  agent: {algorithm: fsm, initial: a, terminal: [a], on_enter: {a: {emit: aaa.approval.granted}}}
  refused: "on_enter.a: `emit` takes a type of your own"
- name: a misspelt result
  agent: {algorithm: fsm, initial: a, terminal: [b], transitions: {a: {aaa.tool.complete: b}}}
  refused: only these move a state
