- name: a tool is called and its result shown
  reference: loop
  simulate: true
  agent: {system: Be brief., tools: [echo], stream: true}
  script: [{when: the task, call: [[echo, {value: seven}]]}, {when: seven, say: It is seven.}]
  log: llm.requested/main llm.completed/main tool.requested/echo tool.completed/echo llm.requested/main llm.completed/main
  value: {text: It is seven., turns: 2}
  asked: ["System: Be brief.\nUser: the task", "Tool: seven"]

- name: messages are used as they are
  agent: {system: Be brief.}
  input: {messages: [{role: user, content: hello}]}
  script: [{say: hi}]
  value: {text: hi, turns: 1}
  never_asked: [Be brief.]

- name: an approved call runs
  reference: granted
  agent: {tools: [gated]}
  script: [{when: the task, call: [[gated, {value: paid}]]}, {when: paid, say: Done.}]
  then: [{approve: true}]
  value: {text: Done., turns: 2}

- name: a denied call does not
  reference: denied
  agent: {tools: [gated]}
  script: [{when: the task, call: [[gated, {value: paid}]]}, {when: ApprovalDenied, say: Not done.}]
  then: [{approve: false}]
  value: {text: Not done., turns: 2}

- name: failed calls are shown to the model
  reference: bad-calls
  agent: {tools: [echo]}
  script:
    - {when: the task, call: [[gated, {}]]}
    - {when: UnknownTool, call: [[echo, {value: bad}]]}
    - {when: a bad value, say: Sorry.}
  value: {text: Sorry., turns: 3}

- name: a failed model call fails the run
  reference: model-fails
  agent: {tools: [echo]}
  script: [{fail: FatalError}]
  kind: failed
  reason: "FatalError: as scripted"

- name: a budget ends it
  reference: over-budget
  agent: {tools: [echo], budget: {max_steps: 3}}
  script: [{call: [[echo, {value: 1}]]}]
  kind: budget_exceeded

- name: a deadline ends it
  reference: deadline
  agent: {tools: [hang], budget: {deadline_s: 1.5}}
  script: [{call: [[hang, {}]]}]
  kind: timeout

- name: a cancel ends it
  reference: cancelled
  agent: {tools: [hang]}
  script: [{call: [[hang, {}]]}]
  then: [{after: aaa.tool.started, cancel: true}]
  kind: cancelled

- name: a session
  reference: chat
  agent: {}
  chat: [hello, again]
  script: [{when: hello, say: hi}, {say: hi again}]
  value: [hi, hi again]
