# yaml-language-server: $schema=../../docs/schemas/agent.json
# $ runlog run router.yaml 'Where is order A1?'
# Your kettle has been shipped.
name: triage
algorithm: router
model: demo/triage
classifier: "task.matches('(?i)refund|warranty') ? 'policy' : null"
default: policy
routes:
  orders:
    description: Questions about one order.
    model: demo/clerk
    tools: [lookup_order]
  policy:
    description: Questions about the shop's rules.
    model: demo/librarian
    tools: [search_documents]
