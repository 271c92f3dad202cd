name: support
model: demo/scripted
system: You handle complaints about orders. Ask which order is meant before you refund one.
tools: [refund]
ask_user: true
stream: true
