- name: the model chooses
  reference: router
  simulate: true
  agent: &router
    algorithm: router
    routes:
      orders: {description: About orders., system: You know orders.}
      other: {algorithm: workflow, nodes: [], output: {text: "Other: ${task}"}}
  script: [{first: You know orders., say: On its way.}, {say: "Sure: {\"route\": \"orders\"}"}]
  log: llm.requested/route llm.completed/route child.started/orders route.selected/orders child.completed/orders/success
  value: {text: On its way., turns: 1}
  asked: ["- orders: About orders.\n- other\nUser: the task"]

- name: the last thing that the user said is the task
  agent: *router
  input: {messages: [{role: user, content: first}, {role: user, content: second}, {role: assistant, content: hm}]}
  script: [{when: second, say: {route: other}}]
  value: {text: "Other: second"}

- name: a rule decides without the model
  agent: {<<: *router, classifier: "task.contains('task') ? 'other' : null"}
  log: child.started/other route.selected/other child.completed/other/success

- name: a rule that names no route leaves it to the model
  agent: {<<: *router, classifier: "'nowhere'"}
  script: [{say: {route: other}}]
  value: {text: "Other: the task"}

- name: without a model the default is taken
  agent: "{name: main, algorithm: router, classifier: 'null', default: a, routes: {a: {algorithm: workflow, nodes: []}}}"
  log: child.started/a route.selected/a child.completed/a/success

- name: an unknown choice takes the default
  agent: {<<: *router, default: other}
  script: [{say: {route: nowhere}}]
  value: {text: "Other: the task"}

- name: with no default it is invalid input
  agent: *router
  script: [{say: no idea}]
  kind: invalid_input

- name: a failed call does not take the default
  agent: {<<: *router, default: other}
  script: [{fail: GuardrailBlocked}]
  kind: blocked

- name: it ends as its child does
  agent: *router
  script: [{first: You know orders., say: On its, cut_short: true}, {say: {route: orders}}]
  kind: no_solution
  value: {text: On its, turns: 1}

- name: a rule that fails names itself
  agent: {<<: *router, classifier: input.kind}
  kind: failed
  reason: "classifier: `input.kind`: No such key: kind"

- name: a child that a client starts is not taken for the route's
  agent: {algorithm: router, classifier: "'a'", routes: {a: {algorithm: workflow, nodes: [{id: a, tool: hang}]}}}
  then: [{adopt: a}, {cancel: true}]
  kind: cancelled

- name: in a session the route sees the earlier turns
  agent: *router
  chat: [one, two]
  script: [{first: You know orders., say: answered}, {say: {route: orders}}]
  value: [answered, answered]
  asked: ["System: You know orders.\nUser: one\nAssistant: answered\nUser: two"]
