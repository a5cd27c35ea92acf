//! The library has no type checker: `nosuch(1 + 'a')` compiles. This finds at publish what would
//! otherwise refuse calls, or quietly match none, at run time.

use cel::{
    IdedExpr,
    common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, operators as op},
};

use super::functions::{self, ENV};
use crate::{Effect, diagnostic::unknown, vars::check_path};

/// Evaluation recurses, on the ordinary stack of a worker.
const MAX_DEPTH: usize = 32;
const TYPE_NAMES: [&str; 10] = ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Type {
    Bool,
    Number,
    Text,
    List,
    Time,
    Unknown,
}

impl Type {
    fn clashes_with(self, other: Self) -> bool {
        self != other && self != Self::Unknown && other != Self::Unknown
    }

    fn name(self) -> &'static str {
        match self {
            Self::Bool => "true or false",
            Self::Number => "a number",
            Self::Text => "a string",
            Self::List => "a list",
            Self::Time => "a timestamp",
            Self::Unknown => "a value",
        }
    }
}

/// What an expression reads.
#[derive(Default)]
pub(crate) struct Uses {
    pub(crate) variables: bool,
    /// It reads `args` or `now`, so it can differ between two calls of one caller.
    pub(crate) args: bool,
    pub(crate) risk: bool,
    /// Top-level arguments, by name.
    pub(crate) arguments: Vec<String>,
    /// The dotted paths whose values it reads.
    pub(crate) paths: Vec<String>,
    /// Names that it compares `tool.name` with.
    pub(crate) tools: Vec<String>,
}

pub(super) fn lint(expression: &IdedExpr, wanted: Type) -> Result<Uses, String> {
    let mut linter = Linter::default();
    match linter.visit(expression)? {
        found if found.clashes_with(wanted) => {
            Err(format!("this must give {}, but gives {}", wanted.name(), found.name()))
        }
        _ => Ok(linter.uses),
    }
}

#[derive(Default)]
struct Linter<'a> {
    uses: Uses,
    locals: Vec<&'a str>,
    depth: usize,
}

impl<'a> Linter<'a> {
    fn visit(&mut self, expression: &'a IdedExpr) -> Result<Type, String> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("the expression nests more than {MAX_DEPTH} levels deep"));
        }
        let found = self.type_of(expression)?;
        self.depth -= 1;
        Ok(found)
    }

    fn type_of(&mut self, expression: &'a IdedExpr) -> Result<Type, String> {
        if let Some(keys) = path(expression) {
            let found = self.variable(&keys)?;
            if matches!(&expression.expr, Expr::Select(select) if select.test) {
                // Masking leaves an argument's name, but not the names within its value.
                self.uses.paths.extend((keys.len() > 2).then(|| keys.join(".")));
                return Ok(Type::Bool);
            }
            self.uses.paths.push(keys.join("."));
            return Ok(found);
        }
        match &expression.expr {
            Expr::Literal(LiteralValue::Boolean(_)) => Ok(Type::Bool),
            Expr::Literal(LiteralValue::Int(_) | LiteralValue::UInt(_) | LiteralValue::Double(_)) => Ok(Type::Number),
            Expr::Literal(LiteralValue::String(_)) => Ok(Type::Text),
            Expr::Literal(_) | Expr::Ident(_) | Expr::Unspecified => Ok(Type::Unknown),
            Expr::Select(select) => self.visit(&select.operand).map(|_| Type::Unknown),
            Expr::List(list) => {
                list.elements.iter().try_for_each(|item| self.visit(item).map(drop)).map(|()| Type::List)
            }
            Expr::Map(map) => {
                for entry in &map.entries {
                    if let EntryExpr::MapEntry(entry) = &entry.expr {
                        self.visit(&entry.key).and(self.visit(&entry.value))?;
                    }
                }
                Ok(Type::Unknown)
            }
            Expr::Struct(message) => Err(format!("no type named `{}`", message.type_name)),
            Expr::Comprehension(fold) => {
                self.visit(&fold.iter_range).and(self.visit(&fold.accu_init))?;
                let outer = self.locals.len();
                self.locals
                    .extend([&fold.iter_var, &fold.accu_var].into_iter().chain(&fold.iter_var2).map(String::as_str));
                self.visit(&fold.loop_cond).and(self.visit(&fold.loop_step)).and(self.visit(&fold.result))?;
                self.locals.truncate(outer);
                Ok(Type::Unknown)
            }
            Expr::Call(call) => self.call(call),
        }
    }

    fn variable(&mut self, keys: &[&str]) -> Result<Type, String> {
        match keys {
            [root, ..] if self.locals.contains(root) => return Ok(Type::Unknown),
            [name] if TYPE_NAMES.contains(name) => return Ok(Type::Unknown),
            ["args", argument, ..] => self.uses.arguments.push((*argument).into()),
            ["risk"] | ["risk", "score" | "tainted"] => self.uses.risk = true,
            ["risk", fields @ ..] => {
                return Err(unknown("field of `risk`", &fields.join("."), crate::vars::RISK_FIELDS));
            }
            _ => check_path(keys)?,
        }
        self.uses.variables = true;
        self.uses.args |= matches!(keys, ["args" | "now", ..]);
        Ok(match keys {
            ["caller", "roles" | "scopes"] => Type::List,
            ["caller", "delegation_depth"] | ["risk", "score"] => Type::Number,
            ["risk", "tainted"] => Type::Bool,
            ["caller", "user" | "tenant" | "agent" | "client"] | ["tool", _] => Type::Text,
            ["now"] => Type::Time,
            _ => Type::Unknown,
        })
    }

    fn call(&mut self, call: &'a CallExpr) -> Result<Type, String> {
        let operands: Vec<_> = call.target.as_deref().into_iter().chain(&call.args).collect();
        let name = call.func_name.as_str();
        if name.starts_with(char::is_alphabetic) {
            check_function(call, &operands)?;
        }
        let types = operands.iter().map(|operand| self.visit(operand)).collect::<Result<Vec<_>, _>>()?;
        match (name, types.as_slice()) {
            (
                op::EQUALS | op::NOT_EQUALS | op::LESS | op::LESS_EQUALS | op::GREATER | op::GREATER_EQUALS,
                &[left, right],
            ) => {
                if left.clashes_with(right) {
                    let hint = if types.contains(&Type::List) { "; `in` looks for a value in a list" } else { "" };
                    return Err(format!("this compares {} with {}{hint}", left.name(), right.name()));
                }
                if matches!(name, op::EQUALS | op::NOT_EQUALS) {
                    self.check_names(&operands)?;
                }
                Ok(Type::Bool)
            }
            (op::IN, &[_, right]) if right.clashes_with(Type::List) => {
                Err(format!("`in` needs a list, not {}", right.name()))
            }
            (op::IN, _) => self.check_names(&operands).map(|()| Type::Bool),
            (op::LOGICAL_AND | op::LOGICAL_OR | op::LOGICAL_NOT, _) => {
                match types.iter().find(|found| found.clashes_with(Type::Bool)) {
                    Some(found) => {
                        Err(format!("`{}` needs true or false, not {}", name.trim_matches('_'), found.name()))
                    }
                    None => Ok(Type::Bool),
                }
            }
            (op::ADD | op::SUBSTRACT | op::MULTIPLY | op::DIVIDE | op::MODULO, &[left, right]) => match (left, right) {
                (Type::Time, _) | (_, Type::Time) => Ok(Type::Unknown),
                _ if left.clashes_with(right) => {
                    Err(format!("`{}` cannot join {} and {}", name.trim_matches('_'), left.name(), right.name()))
                }
                (Type::Unknown, known) | (known, _) => Ok(known),
            },
            (op::CONDITIONAL, &[_, then, otherwise]) if then == otherwise => Ok(then),
            ("size" | "int" | "uint" | "double", _) => Ok(Type::Number),
            ("contains" | "startsWith" | "endsWith" | "matches" | "path_within", &[Type::List, ..]) => {
                Err(format!("`{name}` is for strings; `in` looks for a value in a list"))
            }
            ("contains" | "startsWith" | "endsWith" | "matches" | "path_within", _) => Ok(Type::Bool),
            _ => Ok(Type::Unknown),
        }
    }

    /// Where `tool.effect` or `tool.name` is compared with strings, those must be real ones.
    fn check_names(&mut self, operands: &[&IdedExpr]) -> Result<(), String> {
        let mut names = operands.iter().flat_map(|operand| match &operand.expr {
            Expr::List(list) => list.elements.iter().filter_map(literal).collect(),
            _ => Vec::from_iter(literal(operand)),
        });
        match operands.iter().find_map(|operand| path(operand)).as_deref() {
            Some(["tool", "effect"]) => names
                .find(|name| !Effect::NAMES.contains(name))
                .map_or(Ok(()), |name| Err(unknown("effect", name, Effect::NAMES))),
            Some(["tool", "name"]) => {
                self.uses.tools.extend(names.map(String::from));
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

fn check_function(call: &CallExpr, operands: &[&IdedExpr]) -> Result<(), String> {
    let name = &call.func_name;
    let function = ENV.function(name).ok_or_else(|| unknown("function", name, functions::NAMES.iter().copied()))?;
    let mut overloads = function.overloads();
    if !overloads
        .any(|form| form.is_member_function() == call.target.is_some() && form.arg_types().len() == operands.len())
    {
        let dot = if call.target.is_some() { "…." } else { "" };
        return Err(format!("there is no `{dot}{name}()` that takes {} argument(s)", call.args.len()));
    }
    if name == "matches" {
        let pattern = operands
            .last()
            .and_then(|last| literal(last))
            .ok_or("the pattern of `matches` must be a literal string")?;
        functions::regex(pattern).map_err(|error| {
            format!("`{pattern}` is not a regular expression: {}", error.to_string().lines().last().unwrap_or_default())
        })?;
    }
    Ok(())
}

fn literal(expression: &IdedExpr) -> Option<&str> {
    if let Expr::Literal(LiteralValue::String(text)) = &expression.expr { Some(text.inner()) } else { None }
}

/// The keys of `a.b["c"]`.
fn path(expression: &IdedExpr) -> Option<Vec<&str>> {
    let (parent, key) = match &expression.expr {
        Expr::Ident(name) => return Some(vec![name]),
        Expr::Select(select) => (&*select.operand, select.field.as_str()),
        Expr::Call(call) if call.func_name == op::INDEX => (call.args.first()?, literal(call.args.get(1)?)?),
        _ => return None,
    };
    let mut keys = path(parent).filter(|keys| keys.len() < MAX_DEPTH)?;
    keys.push(key);
    Some(keys)
}
