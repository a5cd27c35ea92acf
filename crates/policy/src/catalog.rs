//! The tools that upstreams offer, by their own definitions.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use indexmap::IndexMap;
use jsonschema::Validator;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

const MIRROR: &str = "x-mcp-header";

/// Each upstream's listing, under the upstream's name.
pub type Catalog = BTreeMap<String, Arc<Listing>>;

/// One upstream's tools, in its order.
pub struct Listing {
    /// The JSON array that they came from.
    pub json: String,
    tools: IndexMap<String, Definition, foldhash::fast::RandomState>,
}

pub struct Definition {
    pub name: String,
    /// The MCP tool object as it came.
    pub json: String,
    /// Arguments that modern MCP mirrors in an `Mcp-Param-` header: a JSON pointer, and the header's ending.
    pub mirrored: Vec<(String, String)>,
    input_schema: Option<Box<RawValue>>,
    /// These two are built when they are needed: most tools of a large server never get a call.
    schema: OnceLock<Result<Value, String>>,
    validator: OnceLock<Result<Validator, String>>,
    output_schema: Option<Box<RawValue>>,
    output_validator: OnceLock<Option<Validator>>,
}

impl Listing {
    pub fn parse(json: String) -> serde_json::Result<Self> {
        let mut tools = IndexMap::default();
        for tool in serde_json::from_str::<Vec<&RawValue>>(&json)? {
            let definition = Definition::parse(tool.get())?;
            tools.entry(definition.name.clone()).or_insert(definition);
        }
        Ok(Self { json, tools })
    }

    pub fn get(&self, name: &str) -> Option<&Definition> {
        self.tools.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Definition> {
        self.tools.values()
    }
}

impl Definition {
    pub(crate) fn parse(json: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            name: String,
            #[serde(rename = "inputSchema")]
            input_schema: Option<Box<RawValue>>,
            #[serde(rename = "outputSchema")]
            output_schema: Option<Box<RawValue>>,
        }
        let Fields { name, input_schema, output_schema } = serde_json::from_str(json)?;
        let (schema, validator, output_validator) = Default::default();
        let mut mirrored = Vec::new();
        if let Some(text) =
            input_schema.as_deref().map(RawValue::get).filter(|text| text.contains(MIRROR) || text.contains(r"\u"))
        {
            find_mirrored(&serde_json::from_str(text)?, "", &mut mirrored);
        }
        Ok(Self { name, json: json.into(), mirrored, input_schema, schema, validator, output_schema, output_validator })
    }

    fn schema(&self) -> Result<&Value, &String> {
        let text = self.input_schema.as_deref().map_or("true", RawValue::get);
        self.schema.get_or_init(|| serde_json::from_str(text).map_err(|error| error.to_string())).as_ref()
    }

    /// The names of its arguments, if its schema lists any.
    pub fn properties(&self) -> Option<impl Iterator<Item = &str>> {
        let properties =
            self.schema().ok()?.get("properties")?.as_object().filter(|properties| !properties.is_empty())?;
        Some(properties.keys().map(String::as_str))
    }

    pub fn declares(&self, argument: &str) -> bool {
        self.schema().ok().and_then(|schema| schema.get("properties")?.get(argument)).is_some()
    }

    /// Whether clients are shown an `outputSchema`, to which they will hold its results.
    pub fn promises_output(&self, content: &crate::Content) -> bool {
        self.output_schema.as_ref().is_some_and(|schema| !content.may_break(schema.get()))
    }

    /// Whether JSON text meets its `outputSchema`, as the strictest client reads that.
    pub fn fits_output(&self, json: &str) -> bool {
        let build = || {
            let schema: Value = serde_json::from_str(self.output_schema.as_ref()?.get()).ok()?;
            jsonschema::options().should_validate_formats(true).build(&schema).ok()
        };
        let fits = |validator: &Validator| serde_json::from_str(json).is_ok_and(|value| validator.is_valid(&value));
        self.output_validator.get_or_init(build).as_ref().is_none_or(fits)
    }

    /// Checks arguments against the tool's own schema. The outer error is a fault of the schema.
    pub fn check(&self, args: &Value) -> Result<Result<(), String>, &str> {
        let built =
            self.validator.get_or_init(|| jsonschema::validator_for(self.schema()?).map_err(|error| error.to_string()));
        built.as_ref().map(|validator| validate(validator, args)).map_err(String::as_str)
    }
}

fn find_mirrored(schema: &Value, pointer: &str, found: &mut Vec<(String, String)>) {
    for (name, property) in schema.get("properties").and_then(Value::as_object).into_iter().flatten() {
        let pointer = format!("{pointer}/{}", name.replace('~', "~0").replace('/', "~1"));
        find_mirrored(property, &pointer, found);
        if let Some(header) = property.get(MIRROR).and_then(Value::as_str) {
            found.push((pointer, header.into()));
        }
    }
}

/// The first fault of `args`, told without its values, which may be secret or huge.
pub(crate) fn validate(validator: &Validator, args: &Value) -> Result<(), String> {
    if validator.is_valid(args) {
        return Ok(());
    }
    validator.validate(args).map_err(|error| {
        let place = match error.instance_path().as_str().strip_prefix('/') {
            Some(path) => format!("`{:.100}`", path.replace('/', ".")),
            None => "the object".into(),
        };
        let text = error.masked_with(&place).to_string();
        if text.contains(&place) || error.instance_path().as_str().is_empty() {
            format!("{text:.400}")
        } else {
            format!("in {place}, {text:.400}")
        }
    })
}
