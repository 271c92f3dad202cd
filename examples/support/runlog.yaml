providers:
  demo: {api: scripted, script: replies.yaml}
tools:
  lookup_order:
    command: [sh, lookup_order.sh]
    description: Finds an order by its id.
    parameters: &order
      type: object
      properties:
        id: {type: string, pattern: "^[A-Z][0-9]+$"}
      required: [id]
      additionalProperties: false
    # The lookup is read-only, so it is safe to retry.
    delivery: at_least_once
  refund:
    command: [sh, refund.sh]
    description: Refunds an order in full.
    parameters: *order
agents: [support.yaml]
