# The configuration file of the server in compose.yaml.
auth:
  keys:
    admin:
      key_env: RUNLOG_ADMIN_KEY
      tenant: "*"
      scopes: [run, read, approve, work, define, admin, delegate]
providers:
  demo: {api: scripted, script: replies.yaml}
agents: [hello.yaml]
