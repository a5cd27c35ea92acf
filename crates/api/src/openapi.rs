//! Describes the JSON form of `AdminService`, from the same descriptors that its code comes from.

use prost::Message;
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet,
    field_descriptor_proto::{Label, Type},
};
use serde_json::{Map, Value, json};

/// Where a method, named as `AddHalt` or `add_halt`, is served as JSON.
pub fn json_path(method: &str) -> String {
    let mut path = String::from("/api/v1/");
    for (index, char) in method.char_indices() {
        path.extend((char == '_' || index > 0 && char.is_ascii_uppercase()).then_some('-'));
        path.extend((char != '_').then(|| char.to_ascii_lowercase()));
    }
    path
}

/// The OpenAPI document.
pub fn openapi() -> String {
    let files = FileDescriptorSet::decode(crate::DESCRIPTORS).unwrap_or_default().file;
    let (mut paths, mut schemas) = (Map::new(), Map::new());
    for file in &files {
        for (service_index, service) in (0..).zip(&file.service).filter(|(_, it)| it.name() == "AdminService") {
            for (index, method) in (0..).zip(&service.method) {
                let mut content =
                    |kind: &str, message| json!({kind: {"schema": reference(message, &files, &mut schemas)}});
                let kind = if method.server_streaming() { "application/x-ndjson" } else { "application/json" };
                let (request, response) =
                    (content("application/json", method.input_type()), content(kind, method.output_type()));
                let failure =
                    json!({"description": "Failure", "content": content("application/json", ".pawlgate.v1.Error")});
                let operation = json!({
                    "operationId": method.name(),
                    "summary": comment(file, &[6, service_index, 2, index]),
                    "requestBody": {"content": request},
                    "responses": {"200": {"description": "Success", "content": response}, "default": failure},
                });
                paths.insert(json_path(method.name()), json!({"post": operation}));
            }
        }
    }
    let document = json!({
        "openapi": "3.1.0",
        "info": {"title": "Pawlgate admin API", "version": "1"},
        "security": [{"adminToken": []}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"adminToken": {"type": "http", "scheme": "bearer"}}},
    });
    format!("{document:#}\n")
}

/// Refers to a message's schema, and adds that to `schemas` with all that it needs.
fn reference(full_name: &str, files: &[FileDescriptorProto], schemas: &mut Map<String, Value>) -> Value {
    let name = full_name.rsplit('.').next().unwrap_or_default();
    let messages =
        files.iter().flat_map(|file| (0..).zip(&file.message_type).map(move |(index, it)| (file, index, it)));
    if let Some((file, index, message)) = { messages }.find(|(.., it)| it.name() == name && !schemas.contains_key(name))
    {
        let mut properties = Map::new();
        for (field_index, field) in (0..).zip(&message.field) {
            let schema = field_schema(field, message, files, schemas);
            properties.insert(field.name().into(), described(schema, comment(file, &[4, index, 2, field_index])));
        }
        let schema = json!({"type": "object", "properties": properties, "additionalProperties": false});
        schemas.insert(name.into(), described(schema, comment(file, &[4, index])));
    }
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn field_schema(
    field: &FieldDescriptorProto,
    message: &DescriptorProto,
    files: &[FileDescriptorProto],
    schemas: &mut Map<String, Value>,
) -> Value {
    // The only nested messages are the entries of maps.
    let entry = message.nested_type.iter().find(|entry| field.type_name().ends_with(&format!(".{}", entry.name())));
    if let Some(value) = entry.and_then(|entry| entry.field.last()) {
        return json!({"type": "object", "additionalProperties": field_schema(value, message, files, schemas)});
    }
    let one = match field.r#type() {
        Type::Message => reference(field.type_name(), files, schemas),
        Type::Bool => json!({"type": "boolean"}),
        Type::String => json!({"type": "string"}),
        Type::Bytes => json!({"type": "string", "contentEncoding": "base64"}),
        Type::Int64 | Type::Uint64 => json!({"type": ["string", "integer"], "format": "int64"}),
        Type::Double | Type::Float => json!({"type": "number"}),
        _ => json!({"type": "integer"}),
    };
    if field.label() == Label::Repeated { json!({"type": "array", "items": one}) } else { one }
}

fn described(mut schema: Value, description: String) -> Value {
    if let Some(keywords) = schema.as_object_mut().filter(|_| !description.is_empty()) {
        keywords.insert("description".into(), description.into());
    }
    schema
}

/// `path` is in the numbering of `descriptor.proto`.
fn comment(file: &FileDescriptorProto, path: &[i32]) -> String {
    let location = file.source_code_info.iter().flat_map(|info| &info.location).find(|location| location.path == path);
    location
        .map(|location| location.leading_comments().split_whitespace().collect::<Vec<_>>().join(" "))
        .unwrap_or_default()
}
