# The first entry whose `contains` is in the last message is the reply.
replies:
  - contains: never came
    tool_calls: [{name: ask_user, arguments: {question: Which order was it?, choices: [A1, B2]}}]
  - contains: A1
    tool_calls: [{name: refund, arguments: {order: A1, amount: 250}}]
  - contains: to my card
    text: Your refund is on its way.  # Not JSON, so the server asks again.
  - contains: cannot be used
    text: '{"resolved": true, "reply": "I have refunded 120.00 to your card."}'
  - contains: other order
    tool_calls: [{name: ask_user, arguments: {question: What is wrong with it?}}]
  - contains: Never mind
    text: '{"resolved": true, "reply": "Glad that it arrived."}'
