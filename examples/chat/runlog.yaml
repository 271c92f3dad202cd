http:
  allowed_origins: ["http://localhost:5173"]
providers:
  demo: {api: scripted, script: replies.yaml}
tools:
  refund:
    command: [echo, refunded]
    description: Refunds an order in full.
    parameters:
      type: object
      properties:
        order: {type: string}
      required: [order]
    requires_approval: true
agents: [support.yaml]
