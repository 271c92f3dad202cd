# The executor echoes a step's description, and so fails if that is `bad`.
- name: a failed step is planned around
  simulate: true
  agent: &agent
    algorithm: plan_and_execute
    executor:
      algorithm: workflow
      output: do
      nodes: [{id: do, tool: echo, args: {value: "${task.capture('[)]: (.*)')}"}}]
  script:
    - {when: Results of the steps, say: All done.}
    - {when: Plan what remains, say: {steps: [{id: a, description: three, depends_on: [a]}, {id: c, description: four, depends_on: [a]}]}}
    - say: {steps: [{id: a, description: one, depends_on: []}, &bad {id: b, description: bad, depends_on: [a]}, {id: z, description: never, depends_on: [b]}]}
  log: >
    llm.requested/plan llm.completed/plan plan.created
    task.started/a child.started/a child.completed/a/success task.started/b child.started/b child.completed/b/failed
    llm.requested/replan llm.completed/replan plan.revised
    task.started/r1-a child.started/r1-a child.completed/r1-a/success task.started/r1-c child.started/r1-c child.completed/r1-c/success
    llm.requested/synth llm.completed/synth
  value: {text: All done., results: {a: one, r1-a: three, r1-c: four}}
  data:
    aaa.plan.revised:
      - steps: [{id: r1-a, description: three, depends_on: [a]}, {id: r1-c, description: four, depends_on: [r1-a]}]
  asked: ['Failures: step "b" ended failed: node do: Simulated: a bad value', 'Results: {"a":"one"}']

- name: steps run up to the limit, and see the results that they depend on
  agent: {algorithm: plan_and_execute, executor: {system: You do.}, max_parallel: 1, synthesize: false}
  input: {messages: [{role: user, content: the task}]}
  script:
    - {first: You do., say: did}
    - say: {steps: [{id: c, description: three, depends_on: [b]}, &one {id: a, description: one, depends_on: []}, {id: b, description: two, depends_on: []}]}
  log: >
    llm.requested/plan llm.completed/plan plan.created
    task.started/a child.started/a child.completed/a/success task.started/b child.started/b child.completed/b/success
    task.started/c child.started/c child.completed/c/success
  asked: ["Task: the task\n\nDo only this step (c): three\n\nResults of earlier steps: {\"b\":{\"text\":\"did\",\"turns\":1}}"]

- name: the executor may be any agent
  reference: plan
  others: [{name: doer, model: sim/one, system: You do.}]
  agent: {algorithm: plan_and_execute, executor: doer}
  script:
    - {first: You do., when: bad, fail: FatalError}
    - {first: You do., say: did}
    - {when: Results of the steps, say: All done.}
    - {when: Plan what remains, say: {steps: [{id: c, description: three, depends_on: [a]}]}}
    - say: {steps: [*one, *bad]}
  value: {text: All done., results: {a: {text: did, turns: 1}, r1-c: {text: did, turns: 1}}}

- name: with no replans left a failed step fails the run
  agent: {<<: *agent, max_replans: 0}
  script: [{say: {steps: [*one, *bad]}}]
  kind: failed
  reason: step "b" ended failed

- name: a step that fails while the planner is thinking is not lost
  agent:
    algorithm: plan_and_execute
    max_replans: 2
    synthesize: false
    executor: {algorithm: workflow, nodes: [], output: "${task.contains('(r2-') ? 'fine' : input.missing}"}
  script: [{say: {steps: [*one, {id: b, description: two, depends_on: []}]}}]
  value: {text: fine, results: {r2-a: fine, r2-b: fine}}
  asked: ['Failures: step "a"', 'Failures: step "b"']

- name: a review revises the plan
  agent: {<<: *agent, review_progress: true, synthesize: false}
  script:
    - {when: Plan what remains, say: {steps: [{id: c, description: better, depends_on: [a]}]}}
    - {say: {steps: [*one, *bad]}}
  value: {text: better, results: {a: one, r1-c: better}}

- name: a review that fails keeps the plan
  agent: {<<: *agent, review_progress: true, synthesize: false}
  script:
    - {when: Plan what remains, fail: FatalError}
    - {say: {steps: [*one, {id: b, description: two, depends_on: [a]}]}}
  log: >
    llm.requested/plan llm.completed/plan plan.created task.started/a child.started/a child.completed/a/success
    llm.requested/review llm.failed/review plan.kept task.started/b child.started/b child.completed/b/success

- name: a synthesis that was cut short is no success
  agent: *agent
  script: [{when: Results of the steps, say: All, cut_short: true}, {say: {steps: [*one]}}]
  kind: no_solution
  value: {text: All, results: {a: one}}

- {name: an empty plan, agent: *agent, script: [{say: {steps: []}}], kind: failed, reason: it has 0 steps}
- {name: no plan, agent: *agent, script: [{say: I would rather not}], kind: failed, reason: the plan is unusable}
- {name: a repeated id, agent: *agent, script: [{say: {steps: [*one, *one]}}], kind: failed, reason: occurs twice}
- {name: an unknown step, agent: *agent, script: [{say: {steps: [*bad]}}], kind: failed, reason: does not exist}
- name: a cycle
  agent: *agent
  script: [{say: {steps: [{id: a, description: one, depends_on: [b]}, *bad]}}]
  kind: failed
  reason: a -> b -> a

- name: in a session
  agent: *agent
  chat: [one]
  script: [{when: Results of the steps, say: All done.}, {say: {steps: [*one]}}]
  value: [All done.]
