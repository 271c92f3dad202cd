# yaml-language-server: $schema=../../docs/schemas/agent.json
# $ runlog run react.yaml 'Where is order A1?'
# Your kettle has been shipped.
name: plain_clerk
algorithm: react
model: demo/react
system: You answer questions about orders.
tools: [lookup_order]
max_turns: 5
