providers:
  demo: {api: scripted, script: replies.yaml}
tools:
  refund: {requires_approval: arguments.amount > 100, approval_expiry_s: 86400}
