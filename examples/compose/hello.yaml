name: hello
model: demo/echo
