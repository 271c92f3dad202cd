- name: the critic's feedback is used
  simulate: true
  agent: {algorithm: generator_critic, system: You write., critic_system: You judge.}
  script:
    - {first: You judge., when: "Task:\nthe task\n\nCandidate:\ndraft", say: {ok: false, feedback: more colour}}
    - {first: You judge., say: {ok: true, feedback: ""}}
    - {when: more colour, say: red}
    - {say: draft}
  log: >
    llm.requested/gen llm.completed/gen llm.requested/critic llm.completed/critic
    llm.requested/gen llm.completed/gen llm.requested/critic llm.completed/critic
  value: {candidate: red, iterations: 2}

- name: an unreadable verdict rejects
  agent: {algorithm: generator_critic, critic_model: sim/two, max_iterations: 1}
  input: {messages: [{role: user, content: a poem}]}
  script: [{when: Candidate, say: Looks ok to me}, {say: draft}]
  kind: no_solution
  reason: could not be read
  asked: [model one, model two, "Task:\na poem"]

- name: a verdict that was cut short rejects
  agent: {algorithm: generator_critic, max_iterations: 1}
  script: [{when: Candidate, say: '{"ok": true} but', cut_short: true}, {say: draft}]
  kind: no_solution

- name: a failed critic fails the run
  agent: {algorithm: generator_critic}
  script: [{when: Candidate, fail: FatalError}, {say: draft}]
  kind: failed

- name: in a session
  agent: {algorithm: generator_critic}
  chat: [one]
  script: [{when: Candidate, say: {ok: true}}, {say: draft}]
  value: [draft]
