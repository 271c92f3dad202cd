replies:
  - {model: echo, text: "{{last}}"}
  - {text: done}
