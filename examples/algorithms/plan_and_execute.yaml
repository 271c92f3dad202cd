# yaml-language-server: $schema=../../docs/schemas/agent.json
# $ runlog run plan_and_execute.yaml 'Compare the progress of orders A1 and B2.'
# A1 has been shipped. B2 is still being packed.
name: analyst
algorithm: plan_and_execute
model: demo/planner
max_parallel: 2
executor:
  model: demo/clerk
  tools: [lookup_order]
budget: {max_steps: 40}
