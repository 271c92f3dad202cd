# yaml-language-server: $schema=../../docs/schemas/agent.json
# $ runlog run supervisor.yaml 'Where is order A1, and can I still return it?'
# Your kettle has been shipped, and you have 30 days to return it.
name: front_desk
algorithm: supervisor
model: demo/lead
timeout_s: 120
workers:
  orders:
    description: Finds out what has become of an order.
    model: demo/clerk
    tools: [lookup_order]
  policy:
    description: Knows the rules for returns, shipping and warranty.
    model: demo/librarian
    tools: [search_documents]
