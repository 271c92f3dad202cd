- name: a waiting state ignores a signal that it has no transition for
  reference: fsm
  simulate: true
  agent: &shop
    algorithm: fsm
    initial: new
    transitions: {new: {shop.paid: paid}, paid: {shop.shipped: done}}
    terminal: [done]
  then: [{signal: shop.shipped}, {signal: shop.paid}, {signal: shop.shipped}]
  any_order: true
  log: shop.shipped fsm.ignored/shop.shipped shop.paid fsm.transitioned/paid shop.shipped fsm.transitioned/done
  value: {state: done, path: [new, paid, done], text: done}

- name: a type that is to be kept waits for its state
  agent: {<<: *shop, keep: [shop.shipped]}
  then: [{signal: shop.shipped}, {signal: shop.other}, {signal: shop.paid}]
  log: shop.shipped shop.other shop.paid fsm.transitioned/paid fsm.transitioned/done

- name: r12 signals that come while a call is open are each taken once, in order
  agent: &early
    algorithm: fsm
    initial: prepare
    on_enter: {prepare: {tool: gated, args: {value: ready}}}
    transitions:
      prepare: {aaa.tool.completed: first, shop.cancel: done}
      first: {shop.vote: second}
      second: {shop.vote: third}
      third: {shop.vote: done}
    terminal: [done]
    output: "${[results.prepare, signals['shop.vote'].n, visits.third]}"
  then: [{signal: shop.vote, data: {n: 1}}, {signal: shop.vote, data: {n: 2}}, {approve: true}, {after: aaa.tool.completed, signal: shop.vote, data: {n: 3}}]
  log: >
    tool.requested/gated approval.requested/gated shop.vote shop.vote approval.granted tool.completed/gated
    fsm.transitioned/first fsm.transitioned/second fsm.transitioned/third shop.vote fsm.transitioned/done
  value: [ready, 3, 1]

- name: r12 however early or late they come
  simulate: true
  agent: {<<: *early, on_enter: {prepare: {tool: echo, args: {value: ready}}}}
  then: [{signal: shop.vote, data: {n: 1}}, {signal: shop.vote, data: {n: 2}}, {signal: shop.vote, data: {n: 3}}]
  value: [ready, 3, 1]

- name: branches, retries, a model, and a last call that is waited for
  simulate: true
  agent:
    algorithm: fsm
    initial: try
    on_enter:
      try: {tool: echo, args: {value: "${visits.try < 3 ? 'bad' : task}"}}
      tell: {prompt: "Report ${event.result}"}
      done: {tool: echo, args: {value: "${results.tell}"}}
    transitions:
      try: {aaa.tool.failed: [{when: visits.try < 5, to: try}, {to: done}], aaa.tool.completed: tell}
      tell: {aaa.llm.completed: done}
    terminal: [done]
  script: [{when: Report the task, say: Reported.}]
  log: >
    tool.requested/echo tool.failed/echo fsm.transitioned/try tool.requested/echo tool.failed/echo fsm.transitioned/try
    tool.requested/echo tool.completed/echo fsm.transitioned/tell llm.requested/tell:3 llm.completed/tell:3
    fsm.transitioned/done tool.requested/echo tool.completed/echo
  value: {state: done, path: [try, try, try, tell, done], text: Reported.}

- name: a signal that no branch takes is ignored
  agent: {algorithm: fsm, initial: a, terminal: [b], transitions: {a: {pay: [{when: event.sum >= input.due, to: b}]}}}
  input: {due: 10}
  then: [{signal: pay, data: {sum: 9.5}}, {signal: pay, data: {sum: 10}}]
  log: pay fsm.ignored/pay pay fsm.transitioned/b

- name: a state times out, and its child is cancelled
  simulate: true
  agent:
    algorithm: fsm
    initial: work
    on_enter: {work: {agent: *shop}}
    transitions: {work: {aaa.child.completed: done}}
    timeouts: {work: {after_s: 0.05, to: rest}, rest: {after_s: 0.05, to: late}}
    terminal: [done, late]
  log: >
    timer.set child.started/work:0 timer.fired fsm.transitioned/rest timer.set child.completed/work:0/cancelled
    fsm.ignored/aaa.child.completed timer.fired fsm.transitioned/late
  value: {state: late, path: [work, rest, late], text: late}

- name: the result of a state that was left is not taken for the next one's
  agent:
    algorithm: fsm
    initial: a
    on_enter: {a: {tool: gated}, b: {tool: hang}}
    transitions: {a: {skip: b}, b: {aaa.tool.completed: wrong, go: done}}
    terminal: [done, wrong]
  then: [{signal: skip}, {approve: true}, {after: aaa.fsm.ignored, signal: go}]
  value: {state: done, path: [a, b, done], text: done}

- name: a reply that was cut short is a failure, and one with no transition fails the run
  agent: &ask {algorithm: fsm, initial: a, terminal: [b], on_enter: {a: {prompt: "${task}"}}, transitions: {a: {aaa.llm.completed: b}}}
  script: [{say: Dear, cut_short: true}]
  kind: failed
  reason: "state a: the reply was cut short"

- name: a state that nothing can move fails the run
  agent: {algorithm: fsm, initial: a, terminal: [b], on_enter: {a: {tool: echo}}, transitions: {a: {aaa.tool.failed: b}}}
  kind: failed
  reason: nothing more can move the state "a"

- name: a loop with no end spans steps, up to the limit
  agent: {algorithm: fsm, initial: a, terminal: [], max_transitions: 3000, on_enter: {a: {emit: again}}, transitions: {a: {again: a}}}
  kind: no_solution
  reason: max_transitions (3000)

- {name: a terminal start, agent: {algorithm: fsm, initial: a, terminal: [a]}, value: {state: a, path: [a], text: a}}

- name: with messages
  agent: *ask
  input: {messages: [{role: user, content: hello}]}
  script: [{when: hello, say: hi}]
  value: {state: b, path: [a, b], text: hi}

- {name: in a session, agent: *ask, chat: [hello], script: [{when: hello, say: hi}], value: [hi]}
