# yaml-language-server: $schema=../../docs/schemas/agent.json
# This run times out unpaid. To pay, use a longer timeout and `--id o1`, then: runlog signal o1 shop.paid '{"sum": 25}'
# $ runlog run fsm.yaml --input '{"order": "B2"}'
# Your toaster is waiting for you: 25 euros are due.
name: payment
algorithm: fsm
model: demo/reminder
initial: checking
terminal: [paid, overdue]
on_enter:
  checking: {tool: lookup_order, args: {id: "${input.order}"}}
  paid: {emit: shop.released, data: {order: "${input.order}"}}
  overdue: {prompt: "Write a kind reminder to pay for this order: ${results.checking}"}
transitions:
  checking:
    aaa.tool.completed: unpaid
  unpaid:
    shop.paid: [{when: event.sum >= results.checking.total, to: paid}]
timeouts:
  unpaid: {after_s: 1, to: overdue}
