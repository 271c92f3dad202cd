//! The OpenAPI description of the chat routes.

use serde_json::{Value, json};

pub fn describe_paths() -> Value {
    let describe_parameter = |name: &str, location: &str, description: &str| {
        json!({
            "name": name, "in": location, "required": location == "path",
            "description": description, "schema": {"type": "string"},
        })
    };
    let name = describe_parameter("name", "path", "The name of a stored agent.");
    let id = describe_parameter("id", "path", "The chat's id, which is its session's id.");
    let page_token = describe_parameter("page_token", "query", "A page's `next_page_token`.");
    let messages = json!({"type": "array", "items": {
        "type": "object",
        "description": "A `UIMessage` of the AI SDK.",
        "required": ["id", "role", "parts"],
        "properties": {
            "id": {"type": "string"},
            "role": {"type": "string"},
            "parts": {"type": "array", "items": {"type": "object"}},
        },
    }});
    let request = json!({
        "type": "object",
        "required": ["id", "messages"],
        "properties": {"id": {"type": "string"}, "messages": messages, "messageId": {"type": "string"}},
    });
    let cancel_request = json!({
        "type": "object",
        "required": ["messageId"],
        "properties": {"messageId": {"type": "string"}},
    });
    let page = json!({
        "type": "object",
        "required": ["messages", "next_page_token"],
        "properties": {"messages": messages, "next_page_token": {"type": "string"}},
    });
    let stream = json!({
        "description": "The turn, as the AI SDK's UI message stream.",
        "content": {"text/event-stream": {"schema": {"type": "string"}}},
    });
    let error = json!({"$ref": "#/components/responses/Error"});
    json!({
        "/v1/agents/{name}/chat": {"post": {
            "operationId": "SendChatMessage",
            "description": "Sends the last user message, or the approvals and answers in the last assistant message.",
            "parameters": [name],
            "requestBody": {"required": true, "content": {"application/json": {"schema": request}}},
            "responses": {"200": stream, "default": error},
        }},
        "/v1/agents/{name}/chat/{id}": {"get": {
            "operationId": "ListChatMessages",
            "description": "Returns a chat's latest messages. Each further page has older ones.",
            "parameters": [name, id, page_token],
            "responses": {
                "200": {"description": "The messages, oldest first.", "content": {"application/json": {"schema": page}}},
                "default": error,
            },
        }},
        "/v1/agents/{name}/chat/{id}/stream": {"get": {
            "operationId": "ResumeChatStream",
            "description": "Streams a chat's latest turn from its start.",
            "parameters": [name, id],
            "responses": {"200": stream, "204": {"description": "The chat has no turn."}, "default": error},
        }},
        "/v1/agents/{name}/chat/{id}/cancel": {"post": {
            "operationId": "CancelChatTurn",
            "description": "Cancels the turn of the assistant message `messageId`.",
            "parameters": [name, id],
            "requestBody": {"required": true, "content": {"application/json": {"schema": cancel_request}}},
            "responses": {"204": {"description": "The turn has ended."}, "default": error},
        }},
    })
}
