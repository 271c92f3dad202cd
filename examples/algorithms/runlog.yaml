# yaml-language-server: $schema=../../docs/schemas/config.json
providers:
  demo: {api: scripted, script: data/replies.yaml}

tools:
  lookup_order:
    command: [sh, data/lookup_order.sh]
    description: Find an order by its id.
    parameters: {type: object, properties: {id: {type: string}}, required: [id]}
    delivery: at_least_once
  search_documents:
    command: [sh, data/search_documents.sh]
    description: Find the passages of the shop's handbook that have the most words of a query.
    parameters: {type: object, properties: {query: {type: string}}, required: [query]}
    delivery: at_least_once

validators:
  address:
    schema:
      type: object
      properties:
        street: {type: string}
        city: {type: string}
        country: {type: string, pattern: "^[A-Z]{2}$"}
      required: [street, city, country]
