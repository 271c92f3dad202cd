# Offers the tools that the scenarios of @modelcontextprotocol/conformance call.
providers:
  demo: {api: scripted, script: replies.yaml}
tools:
  fail: {command: ["false"]}
  sleep: {command: [sh, -c, 'sleep "$(tr -dc 0-9)"; echo done'], delivery: at_least_once}
http:
  mcp_agents:
    test_simple_text: &call {input_schema: {type: object}, task_support: forbidden}
    test_error_handling: *call
    test_tool_with_progress: *call
    test_logging_tool: *call
    test_streaming_elicitation: *call
    greet: *call
    slow_compute: &task {input_schema: {type: object}}
    confirm_delete: *task
    multi_input: *task
    failing_job: {input_schema: {type: object}, task_support: required}
    # The suite calls the first tool by name without tasks, so that one must not ask a question.
    annotated:
      task_support: forbidden
      input_schema: {type: object, properties: {region: {type: string, x-mcp-header: Region}}}
    json_schema_2020_12_tool:
      input_schema:
        $schema: https://json-schema.org/draft/2020-12/schema
        type: object
        $defs:
          address: {$anchor: addressDef, type: object}
        properties:
          address: {$ref: "#/$defs/address"}
        allOf: [{anyOf: [{required: [phone]}, {required: [email]}]}]
        if: {required: [phone]}
        then: {required: [address]}
        else: {required: [email]}
        additionalProperties: false
