//! `POST /v1/RPC`: any RPC, transcoded by its descriptor.

use axum::{
    body::Bytes,
    extract::Request,
    response::{IntoResponse, Response, sse::Event},
};
use futures::{FutureExt, StreamExt, TryStreamExt, stream, stream::BoxStream};
use http::{Uri, header::CONTENT_TYPE};
use prost::{Message, bytes::Buf};
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor, MethodDescriptor, Value};
use runlog_common::{error::Error, names::format_suggestion};
use runlog_proto::{
    limits::MAX_MESSAGE_BYTES,
    transcode::{format_message, get_service, parse_message},
    v1::engine_server::SERVICE_NAME,
};
use tonic::{
    Status, Streaming,
    client::Grpc,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
};

use super::{
    ApiError, Client, PathParameters,
    body::{JSON_MEDIA_TYPE, build_read_error, check_media_type, strip_byte_order_mark},
    parameters::parse_query,
    read_json_body,
    sse::build_rpc_response,
};

pub const UPLOAD_MEDIA_TYPE: &str = "application/octet-stream";
/// The field of an upload's request that carries the body.
pub const CHUNK_FIELD: &str = "chunk";
/// The field that marks the end of an upload, if its request has one.
pub const LAST_FIELD: &str = "last";

type Requests = BoxStream<'static, Result<DynamicMessage, Error>>;

/// Lists the RPCs that take one request, or a stream of chunks.
pub fn list_methods() -> impl Iterator<Item = MethodDescriptor> {
    get_service().methods().filter(|method| {
        !method.is_client_streaming() || method.input().get_field_by_name(CHUNK_FIELD).is_some()
    })
}

fn find_method(name: &str) -> Result<MethodDescriptor, Error> {
    list_methods().find(|method| method.name() == name).ok_or_else(|| {
        let names = Vec::from_iter(list_methods().map(|method| method.name().to_owned()));
        let suggestion = format_suggestion(name, names.iter().map(String::as_str));
        Error::NotFound(format!("the HTTP API has no RPC {name:?}{suggestion}"))
    })
}

pub async fn handle_rpc(
    client: Client,
    PathParameters(name): PathParameters<String>,
    request: Request,
) -> Result<Response, ApiError> {
    let method = find_method(&name)?;
    let requests = match method.is_client_streaming() {
        true => read_upload(method.input(), request).await?,
        false => stream::iter([Ok(read_message(method.input(), request).await?)]).boxed(),
    };
    let mut responses = call_method(client, &method, requests).await?;
    if method.is_server_streaming() {
        return Ok(build_rpc_response(responses, |json| vec![Event::default().data(json)]));
    }
    let response = responses.message().await?;
    let response = response.ok_or_else(|| Status::internal(format!("{name} sent no response")))?;
    Ok(([(CONTENT_TYPE, JSON_MEDIA_TYPE)], response).into_response())
}

/// In gRPC, a single request or response is a stream of one message. The responses are JSON.
async fn call_method(
    client: Client,
    method: &MethodDescriptor,
    requests: Requests,
) -> Result<Streaming<String>, Status> {
    let path = format!("/{SERVICE_NAME}/{}", method.name());
    let path = path.parse().expect("an RPC's name is a valid path");
    let (mut client, codec) = (Grpc::new(client), DynamicCodec(method.output()));
    let Ok(()) = client.ready().await;
    Ok(client.streaming(tonic::Request::new(requests), path, codec).boxed().await?.into_inner())
}

fn parse_request(descriptor: &MessageDescriptor, json: &str) -> Result<DynamicMessage, Error> {
    parse_message(descriptor, json).map_err(|error| Error::Invalid(error.to_string()))
}

async fn read_message(
    descriptor: MessageDescriptor,
    request: Request,
) -> Result<DynamicMessage, ApiError> {
    // Ignoring `?dry_run=true` would be harmful.
    if request.uri().query().is_some_and(|query| !query.is_empty()) {
        return Err(Error::invalid("query", "this RPC takes its fields in the JSON body").into());
    }
    let body = read_json_body(request, MAX_MESSAGE_BYTES).await?;
    let json =
        str::from_utf8(&body).map_err(|error| Error::invalid("the request's body", error))?;
    Ok(parse_request(&descriptor, if json.is_empty() { "{}" } else { json })?)
}

/// Converts the query to the first request, and the body to the following ones as it arrives.
async fn read_upload(
    descriptor: MessageDescriptor,
    request: Request,
) -> Result<Requests, ApiError> {
    check_media_type(request.headers(), &[UPLOAD_MEDIA_TYPE, JSON_MEDIA_TYPE])?;
    let mut first_request = parse_upload_query(&descriptor, request.uri())?;
    let mut chunks = request.into_body().into_data_stream().map_err(build_read_error);
    // This read sends `100 Continue`, which must precede the response's headers.
    let first_chunk = strip_byte_order_mark(chunks.try_next().await?.unwrap_or_default());
    first_request.set_field_by_name(CHUNK_FIELD, Value::Bytes(first_chunk));
    let has_last_field = descriptor.get_field_by_name(LAST_FIELD).is_some();
    let build_request = move |name: &str, value: Value| {
        let mut request = DynamicMessage::new(descriptor.clone());
        request.set_field_by_name(name, value);
        request
    };
    let last_request = has_last_field.then(|| Ok(build_request(LAST_FIELD, Value::Bool(true))));
    let requests =
        chunks.map_ok(move |chunk: Bytes| build_request(CHUNK_FIELD, Value::Bytes(chunk)));
    Ok(stream::iter([Ok(first_request)]).chain(requests).chain(stream::iter(last_request)).boxed())
}

fn parse_upload_query(descriptor: &MessageDescriptor, uri: &Uri) -> Result<DynamicMessage, Error> {
    let mut fields = serde_json::Map::new();
    for (name, text) in parse_query::<Vec<(String, String)>>(uri)? {
        if [CHUNK_FIELD, LAST_FIELD].contains(&name.as_str()) {
            return Err(Error::invalid(&name, "the request's body sets this field"));
        }
        let field = descriptor.get_field_by_name(&name);
        let is_string = field.is_some_and(|field| matches!(field.kind(), Kind::String));
        let value = match serde_json::from_str::<serde_json::Value>(&text) {
            Ok(value) if !is_string => value,
            _ => text.into(),
        };
        fields.insert(name, value);
    }
    parse_request(descriptor, &serde_json::Value::Object(fields).to_string())
}

/// Encodes any request, and formats responses that have this descriptor as JSON.
#[derive(Clone)]
struct DynamicCodec(MessageDescriptor);

impl Codec for DynamicCodec {
    type Encode = Result<DynamicMessage, Error>;
    type Decode = String;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        self.clone()
    }

    fn decoder(&mut self) -> Self {
        self.clone()
    }
}

impl Encoder for DynamicCodec {
    /// An error fails the request stream, so that an interrupted upload does not appear complete.
    type Item = Result<DynamicMessage, Error>;
    type Error = Status;

    fn encode(&mut self, request: Self::Item, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        let request = request.map_err(crate::grpc::convert_error)?;
        request.encode(buffer).map_err(|error| Status::from_error(error.into()))
    }
}

impl Decoder for DynamicCodec {
    type Item = String;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<String>, Status> {
        let response = format_message(&self.0, &buffer.copy_to_bytes(buffer.remaining()));
        response.map(Some).map_err(|error| Status::from_error(error.into()))
    }
}
