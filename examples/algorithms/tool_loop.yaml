# yaml-language-server: $schema=../../docs/schemas/agent.json
# $ runlog run tool_loop.yaml 'Where is order A1?'
# Your kettle has been shipped.
name: clerk
model: demo/clerk
system: You answer questions about orders. Look an order up before you say anything about it.
tools: [lookup_order]
budget: {max_steps: 20}
