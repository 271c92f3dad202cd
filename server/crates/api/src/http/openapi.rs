//! `GET /v1/openapi.json`: an OpenAPI 3.1 document, generated from the descriptors.

use std::{
    collections::{BTreeMap, HashMap},
    sync::LazyLock,
};

use axum::response::{IntoResponse, Response};
use http::header::CONTENT_TYPE;
use prost_reflect::{FieldDescriptor, FileDescriptor, Kind, MessageDescriptor, MethodDescriptor};
use runlog_proto::transcode::{format_enum_value, get_service, is_json_field, is_timestamp};
use serde_json::{Map, Value, json};

use super::{
    body::JSON_MEDIA_TYPE,
    chat,
    rpc::{CHUNK_FIELD, LAST_FIELD, UPLOAD_MEDIA_TYPE, list_methods},
};

const API_DESCRIPTION: &str = "Runs agents durably. Each run is an append-only log of events. \
    The descriptions are the comments of the gRPC service. Where they mention JSON text, this API \
    has a JSON value, and where they mention an enum value, it is in lower case.";
const STREAM_DESCRIPTION: &str = "Server-sent events. The data of each unnamed event has this \
    schema. The last event is `end`, or `error` with an ErrorResponse.";

pub async fn serve_document() -> Response {
    static DOCUMENT: LazyLock<String> = LazyLock::new(|| build_document().to_string());
    ([(CONTENT_TYPE, JSON_MEDIA_TYPE)], DOCUMENT.as_str()).into_response()
}

fn build_document() -> Value {
    let mut generator = Generator { comments: collect_comments(), schemas: BTreeMap::new() };
    // A message that is also used in a request has no required fields, so requests come first.
    for method in list_methods().filter(|method| !method.is_client_streaming()) {
        generator.describe_message(&method.input(), Direction::Request);
    }
    let mut paths = Map::new();
    for method in list_methods() {
        let operation = generator.describe_method(&method);
        paths.insert(format!("/v1/{}", method.name()), json!({"post": operation}));
    }
    paths.insert("/v1/runs/{id}/events".into(), json!({"get": describe_events_route()}));
    if let Value::Object(chat_paths) = chat::describe_paths() {
        paths.extend(chat_paths);
    }
    generator.schemas.insert("ErrorResponse".into(), describe_error());
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "runlog",
            "version": env!("CARGO_PKG_VERSION"),
            "description": API_DESCRIPTION,
        },
        // A server without `auth` needs no credential.
        "security": [{"bearer": []}, {}],
        "paths": paths,
        "components": {
            "schemas": generator.schemas,
            "responses": {"Error": {
                "description": "The request failed.",
                "content": {JSON_MEDIA_TYPE: {"schema": build_reference("ErrorResponse")}},
            }},
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    })
}

fn build_reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn build_responses(description: &str, media_type: &str, schema: Value) -> Value {
    json!({
        "200": {"description": description, "content": {media_type: {"schema": schema}}},
        "default": {"$ref": "#/components/responses/Error"},
    })
}

fn describe_error() -> Value {
    let error = json!({
        "type": "object",
        "required": ["status", "code", "reason", "message", "metadata"],
        "properties": {
            "status": {"type": "integer", "description": "The HTTP status."},
            "code": {"type": "string", "description": "The gRPC code, such as FAILED_PRECONDITION."},
            "reason": {"type": "string", "description": "The specific cause, such as RUN_ENDED."},
            "message": {"type": "string"},
            "metadata": {"type": "object", "additionalProperties": {"type": "string"}},
            "retry_after_ms": {"type": "integer", "description": "Only with RESOURCE_EXHAUSTED."},
        },
    });
    json!({"type": "object", "required": ["error"], "properties": {"error": error}})
}

fn describe_events_route() -> Value {
    let mut responses =
        build_responses(STREAM_DESCRIPTION, "text/event-stream", build_reference("Event"));
    responses["204"] = json!({"description": "The run has ended, and no event follows that id."});
    json!({
        "operationId": "StreamEvents",
        "description": "Streams a run's log until the run ends. The id of an event is its seq.",
        "parameters": [
            {"name": "id", "in": "path", "required": true, "schema": {"type": "string"}},
            {"name": "from_seq", "in": "query", "schema": {"type": "integer", "minimum": 0}},
            {
                "name": "previews", "in": "query", "schema": {"type": "boolean"},
                "description": "Also sends each Preview, as the event `preview`.",
            },
            {
                "name": "Last-Event-ID", "in": "header", "schema": {"type": "string"},
                "description": "Resumes after this seq. It overrides `from_seq`.",
            },
        ],
        "responses": responses,
    })
}

/// The leading comments of the proto files, by file name and by path within the file.
type Comments = HashMap<(String, Vec<i32>), String>;

fn collect_comments() -> Comments {
    let mut comments = Comments::new();
    for file in get_service().parent_pool().file_descriptor_protos() {
        for location in file.source_code_info.iter().flat_map(|info| &info.location) {
            if let Some(comment) = &location.leading_comments {
                let text = Vec::from_iter(comment.trim().lines().map(str::trim)).join("\n");
                comments.insert((file.name().to_owned(), location.path.clone()), text);
            }
        }
    }
    comments
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Request,
    Response,
}

/// Each `describe_` method returns a part of the document, and adds the schemas that it references.
struct Generator {
    comments: Comments,
    schemas: BTreeMap<String, Value>,
}

impl Generator {
    fn find_comment(&self, file: &FileDescriptor, path: &[i32]) -> Option<&str> {
        self.comments.get(&(file.name().to_owned(), path.to_vec())).map(String::as_str)
    }

    fn add_description(&self, mut object: Value, file: &FileDescriptor, path: &[i32]) -> Value {
        if let Some(comment) = self.find_comment(file, path) {
            object["description"] = comment.into();
        }
        object
    }

    fn describe_method(&mut self, method: &MethodDescriptor) -> Value {
        let schema = self.describe_message(&method.output(), Direction::Response);
        let responses = match method.is_server_streaming() {
            true => build_responses(STREAM_DESCRIPTION, "text/event-stream", schema),
            false => build_responses("Success.", JSON_MEDIA_TYPE, schema),
        };
        let mut operation = json!({"operationId": method.name(), "responses": responses});
        let (input, mut parameters) = (method.input(), Vec::new());
        let content = if method.is_client_streaming() {
            for field in
                input.fields().filter(|field| ![CHUNK_FIELD, LAST_FIELD].contains(&field.name()))
            {
                let schema = self.describe_field(&field, Direction::Request);
                parameters.push(json!({"name": field.name(), "in": "query", "schema": schema}));
            }
            operation["parameters"] = parameters.into();
            json!({UPLOAD_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}})
        } else {
            json!({JSON_MEDIA_TYPE: {"schema": build_reference(input.name())}})
        };
        operation["requestBody"] = json!({"required": true, "content": content});
        self.add_description(operation, &method.parent_file(), method.path())
    }

    fn describe_message(&mut self, message: &MessageDescriptor, direction: Direction) -> Value {
        if is_timestamp(message) {
            return json!({"type": "string", "format": "date-time"});
        }
        if !self.schemas.contains_key(message.name()) {
            // The placeholder ends the recursion if a message contains itself.
            self.schemas.insert(message.name().into(), Value::Null);
            let (mut properties, mut required_names) = (Map::new(), Vec::new());
            for field in message.fields() {
                properties.insert(field.name().into(), self.describe_field(&field, direction));
                if direction == Direction::Response && !field.supports_presence() {
                    required_names.push(field.name().to_owned());
                }
            }
            let mut schema = json!({"type": "object", "properties": properties});
            if !required_names.is_empty() {
                schema["required"] = required_names.into();
            }
            let schema = self.add_description(schema, &message.parent_file(), message.path());
            self.schemas.insert(message.name().into(), schema);
        }
        build_reference(message.name())
    }

    fn describe_field(&mut self, field: &FieldDescriptor, direction: Direction) -> Value {
        let schema = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                let values = self.describe_item(&entry.map_entry_value_field(), direction);
                json!({"type": "object", "additionalProperties": values})
            }
            _ if field.is_list() => {
                json!({"type": "array", "items": self.describe_item(field, direction)})
            }
            _ => self.describe_item(field, direction),
        };
        self.add_description(schema, &field.parent_file(), field.path())
    }

    /// Describes the value of a singular field, or one item of a repeated field.
    fn describe_item(&mut self, field: &FieldDescriptor, direction: Direction) -> Value {
        match field.kind() {
            Kind::String if is_json_field(field) => json!({}),
            Kind::String => json!({"type": "string"}),
            Kind::Bool => json!({"type": "boolean"}),
            Kind::Double | Kind::Float => json!({"type": "number", "format": "double"}),
            Kind::Uint32 | Kind::Fixed32 | Kind::Uint64 => {
                json!({"type": "integer", "format": "int64", "minimum": 0})
            }
            Kind::Int32
            | Kind::Sint32
            | Kind::Sfixed32
            | Kind::Int64
            | Kind::Sint64
            | Kind::Sfixed64 => {
                json!({"type": "integer", "format": "int64"})
            }
            Kind::Fixed64 => json!({"type": "string", "pattern": "^[0-9]+$"}),
            Kind::Bytes => json!({"type": "string", "contentEncoding": "base64"}),
            Kind::Message(message) => self.describe_message(&message, direction),
            Kind::Enum(descriptor) => {
                let (file, mut names) = (descriptor.parent_file(), Vec::new());
                let mut lines =
                    Vec::from_iter(self.find_comment(&file, descriptor.path()).map(String::from));
                for value in descriptor.values() {
                    let name = format_enum_value(&value);
                    let comment = self.find_comment(&file, value.path());
                    lines.extend(comment.map(|comment| format!("- `{name}`: {comment}")));
                    names.push(name);
                }
                let schema =
                    json!({"type": "string", "enum": names, "description": lines.join("\n")});
                self.schemas.insert(descriptor.name().into(), schema);
                build_reference(descriptor.name())
            }
        }
    }
}
