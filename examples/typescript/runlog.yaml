providers:
  demo: {api: scripted, script: replies.yaml}
