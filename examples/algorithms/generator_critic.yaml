# yaml-language-server: $schema=../../docs/schemas/agent.json
# $ runlog run generator_critic.yaml 'Tell the customer that their toaster ships on Monday, three days late.'
# We are sorry that your toaster is late. It will ship on Monday.
name: letter_writer
algorithm: generator_critic
model: demo/writer
system: You write short messages to customers.
critic_model: demo/critic
critic_system: Accept a message only if it is polite, and says what happens next.
