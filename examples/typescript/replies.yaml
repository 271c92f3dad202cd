replies:
  - contains: welcome
    text: Welcome aboard!
  - turn: 1
    tool_calls: [{name: lookup_order, arguments: {order: A1}}]
  - turn: 2
    tool_calls: [{name: refund, arguments: {order: A1, amount: 24.90}}]
  - text: "{{last}}."
