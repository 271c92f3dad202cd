# yaml-language-server: $schema=../../docs/schemas/agent.json
# $ runlog run workflow.yaml --input '{"ids": ["A1", "B2", "C3", "Z9"]}'
# Two orders are late: the toaster by 3 days, and the blender by 6.
name: late_orders
algorithm: workflow
model: demo/reporter
nodes:
  - id: orders
    over: input.ids
    max_parallel: 4
    tool: lookup_order
    args: {id: "${item}"}
    on_error: continue        # An unknown id gives null.
  - id: report
    after: [orders]
    when: results.orders.exists(order, order != null && order.days_late > 0)
    prompt: >
      Report these late orders in one sentence:
      ${results.orders.filter(order, order != null && order.days_late > 0)}
output:
  text: "${results.report != null ? results.report : 'Nothing is late.'}"
