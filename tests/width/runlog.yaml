providers:
  test: {api: scripted, script: replies.yaml}
tools:
  guarded: {command: [cat], requires_approval: true}
