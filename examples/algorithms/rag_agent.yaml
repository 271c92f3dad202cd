# yaml-language-server: $schema=../../docs/schemas/agent.json
# $ runlog run rag_agent.yaml 'How long do I have to return an item?'
# You have 30 days, if it is unused [returns].
name: librarian
model: demo/librarian
system: >
  Search the handbook, and answer only from the passages that you find. Cite each by its id in square
  brackets. If they do not settle the question, say so.
tools: [search_documents]
