validators:
  point:
    schema: {type: object, properties: {x: {type: number}}, required: [x]}
  short:
    expression: size(candidate) <= context.task.limit
  scored:
    expression: "{'ok': context.iteration > 1, 'feedback': 'too soon', 'score': 0.5}"
  broken:
    expression: context.missing
  shell:
    command: [sh, -c, 'grep -q yes || { echo "say yes"; echo "it did not" >&2; exit 3; }']
  second:
    command: [sh, -c, 'grep -q ''"iteration":2'' && echo true || echo ''{"ok": false, "feedback": "again"}''']
    stdin: request
  theirs:
    expression: "true"
    tenants: [acme]
  vanish:
    max_attempts: 2
