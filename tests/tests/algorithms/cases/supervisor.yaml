- name: workers and tools are called together, and answer in the model's order
  simulate: true
  others: [{name: writer, model: sim/one, system: You write.}]
  agent:
    algorithm: supervisor
    system: You lead.
    extra_tools: [echo]
    workers:
      writer: {agent: writer, description: Writes prose.}
      counter: {description: Counts., algorithm: workflow, nodes: [], output: {length: "${size(task)}"}}
  script:
    - {first: You write., when: a poem, say: Roses.}
    - {when: the task, call: [[delegate_writer, {task: a poem}], [delegate_counter, {task: abc}], [echo, {value: echoed}]]}
    - {when: echoed, say: All done.}
  any_order: true
  log: >
    llm.requested/main llm.completed/main child.started child.started tool.requested/echo tool.completed/echo
    child.completed/success child.completed/success llm.requested/main llm.completed/main
  value: {text: All done., turns: 2}
  asked:
    - "- writer: Writes prose.\n- counter: Counts."
    - '["echo", "delegate_writer", "delegate_counter"]'
    - "Tool: Roses.\nTool: {\"length\":3}\nTool: echoed"

- name: a worker that fails is reported, and the loop goes on
  agent: {algorithm: supervisor, workers: {w: {system: You work.}}}
  script:
    - {first: You work., fail: FatalError}
    - {when: the task, call: [[delegate_w, {task: x}]]}
    - {when: "ToolError: the worker ended failed: FatalError", say: It failed.}
  value: {text: It failed., turns: 2}

- name: a delegation with bad arguments starts nothing
  agent: {algorithm: supervisor, workers: {w: {}}}
  script: [{when: the task, call: [[delegate_w, {job: x}]]}, {when: InvalidArguments, say: Oops.}]
  log: llm.requested/main llm.completed/main tool.requested/delegate_w tool.failed/delegate_w llm.requested/main llm.completed/main

- name: the budget covers the workers
  agent: {algorithm: supervisor, budget: {max_steps: 4}, workers: {w: {system: You work., tools: [echo]}}}
  script: [{first: You work., call: [[echo, {}]]}, {call: [[delegate_w, {task: x}]]}]
  kind: budget_exceeded

- name: messages keep the list of workers
  agent: {algorithm: supervisor, workers: {w: {}}}
  input: {messages: [{role: system, content: Mine.}, {role: user, content: hello}]}
  script: [{say: hi}]
  asked: ["System: Mine.\n\nYou lead a team."]

- name: in a session
  agent: {algorithm: supervisor, workers: {w: {system: You work.}}}
  chat: [one, two]
  script: [{first: You work., say: worked}, {when: worked, say: done}, {call: [[delegate_w, {task: x}]]}]
  value: [done, done]
