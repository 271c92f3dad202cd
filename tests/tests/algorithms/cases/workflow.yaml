- name: a node whose condition is false is skipped
  reference: graph
  agent:
    algorithm: workflow
    nodes:
      - {id: get, tool: echo, args: {value: {order: "${task}", total: 42.5}}}
      - {id: pay, tool: gated, after: [get], when: results.get.total > 100}
  log: tool.requested/echo tool.completed/echo node.skipped/pay
  value: {get: {order: the task, total: 42.5}, pay: null}

- name: tools, models and agents feed one another
  simulate: true
  others: [{name: poet, model: sim/one, system: You rhyme.}]
  input: {topic: rain}
  agent:
    algorithm: workflow
    nodes:
      - {id: join, after: [poem, word], tool: echo, args: {value: "${results.poem.text} (${results.mood.mood}, ${results.word})"}}
      - {id: word, tool: echo, args: {value: "${input.topic.upper()}"}}
      - id: mood
        system: You classify.
        prompt: Mood of ${input.topic}?
        schema: {type: object, required: [mood]}
      - {id: poem, after: [mood], agent: poet, input: "A ${results.mood.mood} poem"}
    output: join
  script: [{when: Mood of rain?, say: {mood: sad}}, {when: A sad poem, say: Drip.}]
  any_order: true
  log: >
    tool.requested/echo tool.completed/echo llm.requested/mood llm.completed/mood
    child.started/poem child.completed/poem/success tool.requested/echo tool.completed/echo
  value: Drip. (sad, RAIN)

- name: a node sees only what it waits for
  agent:
    algorithm: workflow
    nodes:
      - {id: early, when: "false", tool: echo}
      - {id: a, tool: echo, args: {value: 1}}
      - {id: b, after: [a], tool: echo, args: {value: "${results}"}}
    output: {seen: "${results.b}"}
  value: {seen: {a: 1}}

- name: a failure fails the run, and names its node
  agent: {algorithm: workflow, nodes: [{id: a, tool: echo, args: {value: bad}}, {id: b, tool: hang}]}
  kind: failed
  reason: "node a: Simulated: a bad value"

- name: failures of every kind can be passed over
  agent:
    algorithm: workflow
    nodes:
      - {id: tool, on_error: continue, tool: echo, args: {value: bad}}
      - {id: args, on_error: continue, tool: echo, args: {value: "${input.missing}"}}
      - {id: when, on_error: continue, tool: echo, when: task}
      - {id: cut, on_error: continue, prompt: cut}
      - {id: unfit, on_error: continue, prompt: unfit, schema: {required: [x]}}
      - {id: child, on_error: continue, agent: {}, input: child}
      - {id: last, after: [tool, args, when, cut, unfit, child], tool: echo, args: {value: ran}}
  script: [{when: cut, say: Dear, cut_short: true}, {when: unfit, say: {y: 1}}, {fail: FatalError}]
  value: {tool: null, args: null, when: null, cut: null, unfit: null, child: null, last: ran}

- name: a guard's block is a block
  agent: {algorithm: workflow, nodes: [{id: a, prompt: x}]}
  script: [{fail: GuardrailBlocked}]
  kind: blocked

- name: a call waits for approval
  agent: {algorithm: workflow, nodes: [{id: pay, tool: gated, args: {value: paid}}]}
  then: [{approve: true}]
  value: {pay: paid}

- name: a child is given the run's input unless it has its own
  agent: {algorithm: workflow, nodes: [{id: a, agent: {algorithm: workflow, nodes: [], output: "${input}"}}]}
  value: {a: {task: the task}}

- {name: an empty graph, agent: {algorithm: workflow, nodes: []}, log: "", value: {}}

- name: with messages the value is the last node's
  agent: &talk {algorithm: workflow, nodes: [{id: a, tool: echo, args: {value: "${task}"}}, {id: b, after: [a], prompt: "Say ${results.a}"}]}
  input: {messages: [{role: user, content: hello}]}
  script: [{when: Say hello, say: Hello.}]
  value: Hello.

- name: in a session
  agent: *talk
  chat: [hello]
  script: [{when: Say hello, say: Hello.}]
  value: [Hello.]
