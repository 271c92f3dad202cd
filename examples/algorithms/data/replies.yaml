# The first matching reply is used. `model` is the part of an agent's model after `demo/`.
replies:
  - {model: react, turn: 1, text: "Thought: I need the order.\nAction: lookup_order\nAction Input: {\"id\": \"A1\"}"}
  - {model: react, contains: shipped, text: "Thought: It has left.\nFinal Answer: Your kettle has been shipped."}

  - model: lead
    turn: 1
    tool_calls:
      - {name: delegate_orders, arguments: {task: "Where is order A1?"}}
      - {name: delegate_policy, arguments: {task: "How long do I have to return an item?"}}
  - {model: lead, contains: 30 days, text: "Your kettle has been shipped, and you have 30 days to return it."}

  - {model: planner, contains: Results of the steps, text: "A1 has been shipped. B2 is still being packed."}
  - model: planner
    text: >
      {"steps": [{"id": "first", "description": "Find order A1.", "depends_on": []},
                 {"id": "second", "description": "Find order B2.", "depends_on": []}]}

  - {model: triage, contains: order, text: '{"route": "orders"}'}
  - {model: triage, text: '{"route": "policy"}'}

  - {model: reporter, contains: blender, text: "Two orders are late: the toaster by 3 days, and the blender by 6."}
  - {model: reminder, contains: toaster, text: "Your toaster is waiting for you: 25 euros are due."}

  - {model: extractor, turn: 1, text: '{"street": "12 Quay Street", "city": "Galway", "country": "Ireland"}'}
  - {model: extractor, text: '{"street": "12 Quay Street", "city": "Galway", "country": "IE"}'}

  - {model: writer, turn: 1, text: Your toaster is late.}
  - {model: writer, text: We are sorry that your toaster is late. It will ship on Monday.}
  - {model: critic, contains: will ship, text: '{"ok": true, "feedback": ""}'}
  - {model: critic, text: '{"ok": false, "feedback": "Apologise, and say what happens next."}'}

  - {model: reckoner, text: "Three cost 120, and a tenth of that is 12.\nAnswer: 108"}

  - {model: librarian, turn: 1, tool_calls: [{name: search_documents, arguments: {query: return refund}}]}
  - {model: librarian, contains: 30 days, text: "You have 30 days, if it is unused [returns]."}

  - {model: clerk, turn: 1, contains: Find order B2, tool_calls: [{name: lookup_order, arguments: {id: B2}}]}
  - {model: clerk, turn: 1, tool_calls: [{name: lookup_order, arguments: {id: A1}}]}
  - {model: clerk, contains: shipped, text: Your kettle has been shipped.}
  - {model: clerk, contains: packing, text: Your toaster is still being packed.}
