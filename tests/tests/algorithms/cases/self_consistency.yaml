- name: the commonest answer wins
  agent: {algorithm: self_consistency, n: 6, system: Be careful.}
  script:
    - {once: true, say: "Answer: 41"}
    - {once: true, say: "answer: maybe\nSo.\nANSWER: $42.\nThanks"}
    - {once: true, say: "Thinking.\n$42."}
    - {once: true, say: "Answer: 41", cut_short: true}
    - {once: true, say: "Answer: 41", cut_short: true}
    - {fail: FatalError}
  value: {answer: $42., votes: 2, samples: 3, agreement: 0.667}
  asked: ["System: Be careful.\n\nReason step by step."]
  never_asked: [temperature]

- name: an expression takes the answer out
  agent: {algorithm: self_consistency, n: 3, extract: "reply.capture('<(.*)>')"}
  script: [{once: true, say: <Paris>}, {once: true, say: <Paris>}, {say: no brackets}]
  value: {answer: Paris, votes: 2, samples: 2, agreement: 1.0}
  never_asked: ["Answer:"]

- name: each sample has its own tag
  simulate: true
  agent: {algorithm: self_consistency, n: 2, temperature: 1}
  input: {messages: [{role: user, content: six times seven}]}
  script: [{say: "Answer: 42"}]
  asked: ['{"temperature": 1.0}']
  any_order: true
  log: llm.requested/s0 llm.requested/s1 llm.completed/s0 llm.completed/s1
  value: {answer: "42", votes: 2, samples: 2, agreement: 1.0}

- name: it fails if every sample does
  agent: {algorithm: self_consistency}
  script: [{fail: GuardrailBlocked}]
  kind: failed
  reason: GuardrailBlocked

- name: input of the wrong shape
  agent: {algorithm: self_consistency}
  input: {task: [1]}
  kind: invalid_input

- name: in a session
  agent: {algorithm: self_consistency}
  chat: [one]
  script: [{say: "Answer: 42"}]
  value: ["42"]
