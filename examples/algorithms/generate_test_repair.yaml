# yaml-language-server: $schema=../../docs/schemas/agent.json
# $ runlog run generate_test_repair.yaml 'Send it to 12 Quay Street in Galway, Ireland.'
# {"street": "12 Quay Street", "city": "Galway", "country": "IE"}
name: address_reader
algorithm: generate_test_repair
model: demo/extractor
system: Reply with the address in the message, as JSON with street, city and country.
validator: address
