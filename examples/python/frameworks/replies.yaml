replies:
  - turn: 1
    tool_calls: [{name: refund, arguments: {order: A1, amount: 24.90}}]
  - text: "{{last}}."
