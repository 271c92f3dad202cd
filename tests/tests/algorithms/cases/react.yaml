- name: an action runs, and its result is observed
  simulate: true
  agent: {algorithm: react, system: Be brief., tools: [echo]}
  script:
    - when: the task
      say: "Thought: look\nAction: `echo`\nAction Input: ```json\n{\"value\": \"seven\"}\n```\nObservation: made up\nFinal Answer: made up"
    - {when: "Observation: seven", say: "Thought: so\nFinal Answer:  Seven. No Action: needed. "}
  log: llm.requested/main llm.completed/main tool.requested/echo tool.completed/echo llm.requested/main llm.completed/main
  value: {text: "Seven. No Action: needed.", turns: 2}
  asked: ["System: Be brief.\n\nWork in steps", "- echo:", '{"stop": ["\nObservation:"]} []']

- name: messages keep the protocol, and a plain reply is the answer
  agent: {algorithm: react, tools: [echo]}
  input: {messages: [{role: user, content: hello}]}
  script: [{first: "Final Answer:", say: " hi "}]
  value: {text: hi, turns: 1}

- name: an input that is no object runs nothing
  agent: {algorithm: react, tools: [echo]}
  script: [{when: the task, say: "Action: echo\nAction Input: seven"}, {when: must be a JSON object, say: "Final Answer: no"}]
  log: llm.requested/main llm.completed/main llm.requested/main llm.completed/main

- name: an action that was cut short runs nothing
  agent: {algorithm: react, tools: [echo]}
  script: [{when: the task, say: "Action: echo", cut_short: true}, {when: cut short, say: "Final Answer: no"}]
  log: llm.requested/main llm.completed/main llm.requested/main llm.completed/main

- name: an answer that was cut short is no success
  agent: {algorithm: react}
  script: [{say: "Final Answer: Dear", cut_short: true}]
  kind: no_solution
  value: {text: Dear, turns: 1}

- name: a tool that it does not list is unknown, and turns run out
  agent: {algorithm: react, max_turns: 2}
  script: [{say: "Action: echo"}]
  log: llm.requested/main llm.completed/main tool.requested/echo tool.failed/echo llm.requested/main llm.completed/main
  kind: no_solution
  asked: ["Observation: UnknownTool"]

- name: in a session
  agent: {algorithm: react}
  chat: [one, two]
  script: [{when: one, say: "Final Answer: first"}, {say: "Final Answer: second"}]
  value: [first, second]
  asked: ["User: one\nAssistant: first\nUser: two"]
