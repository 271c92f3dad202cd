- name: a rejected candidate is repaired
  reference: repair
  simulate: true
  agent: {algorithm: generate_test_repair, validator: is_42}
  script: [{when: 41 is not 42, say: "```text\n42\n```"}, {say: "41"}]
  log: >
    llm.requested/gen llm.completed/gen validate.requested validate.completed
    llm.requested/gen llm.completed/gen validate.requested validate.completed
  value: {candidate: "42", iterations: 2}
  data:
    aaa.validate.requested:
      - {candidate: "41", validator: is_42, context: {task: {task: the task}, iteration: 1}}
      - {candidate: "42", validator: is_42, context: {task: {task: the task}, iteration: 2}}

- name: the last rejection is no solution
  agent: {algorithm: generate_test_repair, validator: is_42, max_iterations: 2, extract_code: false}
  input: {messages: [{role: user, content: go}]}
  script: [{say: "```\n42\n```"}]
  kind: no_solution
  reason: is not 42
  value: {candidate: "```\n42\n```", iterations: 2}

- name: a candidate that was cut short is not judged
  agent: {algorithm: generate_test_repair, validator: is_42, max_iterations: 1}
  script: [{say: "42", cut_short: true}]
  log: llm.requested/gen llm.completed/gen
  kind: no_solution
  reason: cut short

- name: a schema
  agent: {algorithm: generate_test_repair, validator: point}
  script: [{when: the task, say: "{x"}, {when: not valid JSON, say: {x: far}}, {when: '$/x: "far" is not of type', say: {x: 1}}]
  value: {candidate: '{"x":1}', iterations: 3}

- name: an expression that gives a boolean
  agent: {algorithm: generate_test_repair, validator: short}
  input: {task: go, limit: 3}
  script: [{when: "it must hold that: size(candidate)", say: ok}, {say: too long}]
  value: {candidate: ok, iterations: 2}

- name: an expression that gives a verdict
  agent: {algorithm: generate_test_repair, validator: scored}
  script: [{say: x}]
  data:
    aaa.validate.completed:
      - verdict: {ok: false, feedback: too soon, score: 0.5}
      - verdict: {ok: true, feedback: too soon, score: 0.5}

- name: a command reads the candidate
  agent: {algorithm: generate_test_repair, validator: shell}
  script: [{when: "say yes\nthe check exited with status 3", say: "yes"}, {say: "no"}]
  value: {candidate: "yes", iterations: 2}
  asked: [it did not]

- name: a command reads the request and prints a verdict
  agent: {algorithm: generate_test_repair, validator: second}
  script: [{say: x}]
  value: {candidate: x, iterations: 2}
  asked: ["accepted:\nagain"]

- name: an expression that fails rejects
  agent: {algorithm: generate_test_repair, validator: broken, max_iterations: 1}
  script: [{say: x}]
  kind: no_solution
  reason: 'the validator "broken" gave no verdict: ExpressionError'

- name: a validator that fails rejects
  agent: {algorithm: generate_test_repair, validator: crash, max_iterations: 1}
  script: [{say: x}]
  kind: no_solution
  reason: "Oops: it broke"

- name: a lost attempt is made again
  agent: {algorithm: generate_test_repair, validator: vanish, max_iterations: 1}
  script: [{say: x}]
  kind: no_solution
  reason: all 2 attempts were lost

- name: a validation is no step
  agent: {algorithm: generate_test_repair, validator: is_42, budget: {max_steps: 1}}
  script: [{say: "42"}]

- name: in a session
  agent: {algorithm: generate_test_repair, validator: is_42}
  chat: [one]
  script: [{say: "42"}]
  value: ["42"]
