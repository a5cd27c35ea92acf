//! A tool's `params`. JSON Schema ignores keywords that it does not know, so `maximun: 100` would
//! bound nothing; here it is an error.

use jsonschema::Validator;
use serde_json::{Map, Value, json};

use crate::{Diagnostics, diagnostic::unknown, document::Named, located::At};

const HOLD_A_SCHEMA: [&str; 11] = [
    "additionalProperties",
    "contains",
    "contentSchema",
    "else",
    "if",
    "items",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
];
const HOLD_SCHEMAS: [&str; 7] =
    ["allOf", "anyOf", "oneOf", "prefixItems", "dependentSchemas", "patternProperties", "properties"];
const PLAIN: [&str; 26] = [
    "$comment",
    "const",
    "default",
    "dependentRequired",
    "description",
    "enum",
    "examples",
    "exclusiveMaximum",
    "exclusiveMinimum",
    "format",
    "maxContains",
    "maxItems",
    "maxLength",
    "maxProperties",
    "maximum",
    "minContains",
    "minItems",
    "minLength",
    "minProperties",
    "minimum",
    "multipleOf",
    "pattern",
    "required",
    "title",
    "type",
    "uniqueItems",
];

pub(super) fn compile(written: &Named<At<Value>>, faults: &mut Diagnostics) -> (Map<String, Value>, Option<Validator>) {
    let params: Map<_, _> = written.iter().map(|(name, schema)| (name.value.clone(), schema.value.clone())).collect();
    for schema in written.values() {
        faults.check(schema.place, check_keywords(schema));
    }
    let validator = (!params.is_empty()).then(|| {
        build(&json!({"properties": Map::from_iter(params.iter().map(|(name, schema)| (name.clone(), typed(schema))))}))
    });
    if let Some(Err(_)) = validator {
        for schema in written.values() {
            faults.check(schema.place, build(schema));
        }
    }
    (params, validator.and_then(Result::ok))
}

/// A bound says nothing of a value of another type, so `maximum: 5` alone would admit `"900"`.
fn typed(schema: &Value) -> Value {
    let families: [(&str, &[&str]); 4] = [
        ("number", &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"]),
        ("string", &["minLength", "maxLength", "pattern", "format"]),
        ("array", &["minItems", "maxItems", "items", "prefixItems"]),
        ("object", &["properties", "patternProperties", "additionalProperties"]),
    ];
    let bounded = families.iter().filter(|(_, keywords)| keywords.iter().any(|keyword| schema.get(keyword).is_some()));
    let (mut typed, types) = (schema.clone(), bounded.map(|&(name, _)| name).chain(["null"]).collect::<Vec<_>>());
    if let (Some(keywords), [_, _, ..]) = (typed.as_object_mut(), types.as_slice()) {
        keywords.entry("type").or_insert(types.into());
    }
    for (keyword, inner) in typed.as_object_mut().into_iter().flatten() {
        let schemas = match (keyword.as_str(), inner) {
            ("items" | "additionalProperties" | "contains", inner) => vec![inner],
            ("prefixItems" | "allOf" | "anyOf", Value::Array(inner)) => inner.iter_mut().collect(),
            ("properties" | "patternProperties", Value::Object(inner)) => inner.values_mut().collect(),
            _ => continue,
        };
        schemas.into_iter().for_each(|schema| *schema = self::typed(schema));
    }
    typed
}

fn build(schema: &Value) -> Result<Validator, String> {
    let options = jsonschema::options().should_validate_formats(true).should_ignore_unknown_formats(false);
    options.build(schema).map_err(|error| format!("this is not valid JSON Schema: {error}"))
}

fn check_keywords(schema: &Value) -> Result<(), String> {
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match (keyword.as_str(), value) {
            (keyword, inner) if HOLD_A_SCHEMA.contains(&keyword) => check_keywords(inner)?,
            (keyword, Value::Array(inner)) if HOLD_SCHEMAS.contains(&keyword) => {
                inner.iter().try_for_each(check_keywords)?
            }
            (keyword, Value::Object(inner)) if HOLD_SCHEMAS.contains(&keyword) => {
                inner.values().try_for_each(check_keywords)?
            }
            (keyword, _) if PLAIN.contains(&keyword) || HOLD_SCHEMAS.contains(&keyword) => {}
            (keyword, _) => {
                let known = PLAIN.into_iter().chain(HOLD_A_SCHEMA).chain(HOLD_SCHEMAS);
                return Err(unknown("JSON Schema keyword", keyword, known));
            }
        }
    }
    Ok(())
}
