# The replies of the scripted provider `demo`. The delays leave time to interrupt a run.
replies:
  - turn: 1
    delay_ms: 1000
    tool_calls: [{name: lookup_order, arguments: {id: A1}}]
  - turn: 2
    contains: lost
    delay_ms: 1000
    tool_calls: [{name: refund, arguments: {id: A1}}]
  - contains: Refunded
    word_delay_ms: 150
    text: "I am sorry: order A1 was lost on its way. {{last}}"
  - text: "A colleague will look at order A1, because the last thing that I heard was: {{last}}"
