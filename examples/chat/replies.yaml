replies:
  - after: user
    contains: refund
    text: I can help with that.
    tool_calls: [{name: ask_user, arguments: {question: "Which order?", choices: [A1, B2]}}]
  - after: tool
    contains: ApprovalDenied
    text: I have left the order as it is.
  - after: tool
    contains: refunded
    text: The refund is on its way.
  - after: tool
    contains: A1
    tool_calls: [{name: refund, arguments: {order: A1}}]
  - after: tool
    contains: B2
    tool_calls: [{name: refund, arguments: {order: B2}}]
  - after: tool
    text: "I cannot find the order {{last}}."
  - word_delay_ms: 200
    text: >-
      This reply is slow, so that you have time to interrupt it. Reload the page, and it continues
      where it was. Kill the server and start it again, and the reply is retracted and written once
      more. To see a question and an approval, ask me for a refund.
