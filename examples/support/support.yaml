name: support
model: demo/scripted
system: >
  You handle complaints about orders. Look the order up first, and refund it only if it was lost.
  Answer in one or two sentences.
tools: [lookup_order, refund]
stream: true
budget: {max_steps: 12}
