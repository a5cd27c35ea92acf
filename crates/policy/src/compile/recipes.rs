use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value, json};

use crate::{
    Definition, Diagnostics, Recipe,
    diagnostic::unknown,
    document::{self, Document},
    glob,
    located::{At, Place},
    recipe::Form,
    template::{Part, Template, ValueTemplate},
};

const METHODS: [&str; 6] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD"];

/// Comments, quoted text and casts, in which nothing is a placeholder; then a placeholder, and what must not be there.
static TOKENS: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let skipped = r#"--[^\n]*|/\*(?s:.)*?\*/|\b[eE]'(?:[^'\\]|\\(?s:.)|'')*'|'[^']*'|"[^"]*"|\$\$(?s:.)*?\$\$|::"#;
    Regex::new(&format!(
        r"{skipped}|:([A-Za-z_]\w*(?:\.\w+)+)|(;|\$\d+)|((?i)\bas\s*\(\s*(?:insert|update|delete|merge)\b)"
    ))
    .ok()
});

pub(super) fn compile(
    document: &Document,
    name: &At<String>,
    written: &document::Tool,
    faults: &mut Diagnostics,
) -> Option<Recipe> {
    let upstream = written.upstream.get().and_then(|upstream| document.upstreams.get(upstream));
    let (is_http, is_sql) =
        upstream.map_or((false, false), |it| (it.http.get().is_some(), it.postgres.get().is_some()));
    for (fits, place, key, kind) in
        [(is_http, written.request.place(), "request", "http"), (is_sql, written.sql.place(), "sql", "postgres")]
    {
        match (fits, place) {
            (false, Some(place)) => faults.add(place, format!("`{key}` is for a tool whose `upstream` has `{kind}`")),
            (true, None) => {
                faults.add(name.place, format!("an upstream with `{kind}` serves only tools that have `{key}`"))
            }
            _ => {}
        }
    }
    if let Some(rows) = written.max_rows.get().filter(|rows| !is_sql || rows.value == 0) {
        faults.add(rows.place, "`max_rows` is for a tool that has `sql`, and is at least 1");
    }
    let mut used = Vec::new();
    let mut see = |place: Place, template: &Template| {
        used.extend(template.arguments().map(|argument| (place, argument.to_owned())))
    };
    let form = match (written.request.get(), written.sql.get()) {
        (Some(request), _) => http(request, &mut see, faults)?,
        (_, Some(sql)) => {
            let (pieces, values) = faults.ok(sql.place, split(sql))?;
            values.iter().for_each(|value| see(sql.place, value));
            Form::Sql { pieces, values, max_rows: written.max_rows.value().unwrap_or(1000) }
        }
        _ => return None,
    };
    if glob::is_glob(name) || written.upstream_name.get().is_some() {
        faults.add(name.place, "a tool that has `request` or `sql` has one name, without `*` or `upstream_name`");
    }
    let mut properties =
        Map::from_iter(written.params.iter().map(|(name, schema)| (name.value.clone(), schema.value.clone())));
    let defaults = Map::from_iter(
        properties.iter().filter_map(|(name, schema)| Some((name.clone(), schema.get("default")?.clone()))),
    );
    properties.extend(written.set_args.keys().map(|name| (name.value.clone(), json!({}))));
    for (place, argument) in used.iter().filter(|(_, argument)| !properties.contains_key(argument)) {
        faults.add(*place, unknown("entry of `params`", argument, properties.keys().map(String::as_str)));
    }
    let required = Vec::from_iter(properties.keys().filter(|name| !defaults.contains_key(*name)));
    let mut shown = properties.clone();
    // A default of null says that the argument may be left out.
    shown
        .values_mut()
        .filter_map(Value::as_object_mut)
        .for_each(|schema| schema.retain(|key, value| key != "default" || !value.is_null()));
    let schema = json!({"type": "object", "properties": shown, "required": required, "additionalProperties": false});
    let definition = json!({"name": name.value, "description": written.description.value().unwrap_or_default(), "inputSchema": schema, "annotations": {"readOnlyHint": !written.effect.writes()}});
    Some(Recipe { definition: Definition::parse(&definition.to_string()).ok()?, defaults, form })
}

fn http(request: &document::Request, see: &mut impl FnMut(Place, &Template), faults: &mut Diagnostics) -> Option<Form> {
    let method = request.method.get().map_or(Some(http::Method::GET), |method| {
        let known =
            METHODS.into_iter().find(|known| known.eq_ignore_ascii_case(method)).and_then(|known| known.parse().ok());
        faults.ok(method.place, known.ok_or_else(|| unknown("method", method, METHODS)))
    });
    let path = faults.ok(request.path.place, Template::parse(&request.path))?;
    see(request.path.place, &path);
    let is_plain = |part: &Part| !matches!(part, Part::Text(text) if text.contains('#') || format!("/{text}").parse::<http::uri::PathAndQuery>().is_err());
    if !request.path.starts_with('/') || !path.0.iter().all(is_plain) {
        faults.add(request.path.place, "a `path` begins with `/`, and has no spaces or `#`");
    }
    let mut value = |value: &At<Value>| {
        faults.ok(value.place, ValueTemplate::parse(value, &mut |template| see(value.place, template)))
    };
    let query =
        request.query.iter().filter_map(|(name, template)| Some((name.value.clone(), value(template)?))).collect();
    Some(Form::Http { method: method?, path, query, body: request.body.get().and_then(value) })
}

fn split(sql: &str) -> Result<(Vec<String>, Vec<Template>), String> {
    let (sql, mut pieces, mut values, mut done) = (sql.trim().trim_end_matches(';'), Vec::new(), Vec::new(), 0);
    for token in TOKENS.iter().flat_map(|tokens| tokens.captures_iter(sql)) {
        if let Some(stray) = token.get(2) {
            return Err(format!(
                "`sql` is one statement, with values written as `:args.name` or `:caller.name`; it cannot have `{}`",
                stray.as_str()
            ));
        } else if token.get(3).is_some() {
            return Err("a `with` cannot hold a statement that writes; put it in a function, and call that".into());
        } else if let Some(text) = token
            .get(0)
            .map(|text| text.as_str())
            .filter(|text| text.ends_with('\'') && (text.contains(":args.") || text.contains(":caller.")))
        {
            return Err(format!(
                "nothing is bound within quotes, as in {text:.100}; join the parts, such as `'%' || :args.name || '%'`"
            ));
        } else if let Some(path) = token.get(1) {
            values.push(Template::parse(&format!("{{{}}}", path.as_str()))?);
            pieces.push(sql.get(done..path.start() - 1).unwrap_or_default().into());
            done = path.end();
        }
    }
    pieces.push(sql.get(done..).unwrap_or_default().into());
    Ok((pieces, values))
}
