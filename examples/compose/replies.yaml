replies:
  - text: "You said: {{last}}"
