replies:
  - {model: one_question, turn: 1, tool_calls: [{name: ask_user, arguments: {question: "Delete?"}}]}
  - model: two_questions
    turn: 1
    tool_calls:
      - {name: ask_user, arguments: {question: "Name?"}}
      - {name: ask_user, arguments: {question: "Confirm?"}}
  - text: Hello, World!
