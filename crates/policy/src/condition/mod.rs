//! CEL. Nothing outside this module knows the library.

mod functions;
mod lint;
mod scope;

use cel::{Context, ExecutionError, Program, Value};
pub(crate) use lint::{Type, Uses};

use crate::vars::{Fault, Vars};

const MAX_LENGTH: usize = 16 << 10;

pub(crate) struct Expression {
    source: String,
    program: Program,
    pub(crate) uses: Box<Uses>,
}

impl Expression {
    /// Needs a large stack.
    pub(crate) fn compile(source: &str, wanted: Type) -> Result<Self, String> {
        if source.len() > MAX_LENGTH {
            return Err("an expression may have at most 16 KiB".into());
        }
        let program = functions::ENV.compile(source).map_err(|errors| {
            let first = errors.errors.first().map_or("", |error| error.msg.as_str());
            format!("`{source:.100}` is not valid CEL: {first:.200}")
        })?;
        let uses = lint::lint(program.expression(), wanted)?;
        if !uses.variables {
            match program.execute(&Context::with_env(functions::ENV.clone())) {
                Ok(Value::Bool(false)) => return Err(format!("`{source}` is never true")),
                Err(error) => return Err(format!("`{source}` cannot be evaluated: {error}")),
                Ok(_) => {}
            }
        }
        Ok(Self { source: source.into(), program, uses: Box::new(uses) })
    }

    pub(crate) fn holds(&self, vars: &Vars) -> Result<bool, Fault> {
        self.evaluate(vars, "is neither true nor false", |value| {
            if let Value::Bool(holds) = value { Some(holds) } else { None }
        })
    }

    /// A number that is not negative.
    pub(crate) fn amount(&self, vars: &Vars) -> Result<f64, Fault> {
        self.evaluate(vars, "must be a number, and not a negative one", |value| {
            let amount = match value {
                Value::Int(int) => int as f64,
                Value::UInt(uint) => uint as f64,
                Value::Float(double) => double,
                _ => return None,
            };
            (amount >= 0.0).then_some(amount)
        })
    }

    pub(crate) fn text(&self, vars: &Vars) -> Result<String, Fault> {
        self.evaluate(vars, "is not a string", |value| {
            if let Value::String(text) = value { Some(text.to_string()) } else { None }
        })
    }

    pub(crate) fn fault(&self, problem: &str) -> Fault {
        Fault { message: format!("`{:.200}` {problem}", self.source), in_arguments: self.uses.args, is_unknown: false }
    }

    fn evaluate<T>(&self, vars: &Vars, otherwise: &str, read: impl Fn(Value) -> Option<T>) -> Result<T, Fault> {
        self.uses.paths.iter().try_for_each(|path| vars.require_known(path))?;
        let scope = scope::Scope::new(vars);
        let mut context = Context::with_env(functions::ENV.clone());
        context.set_variable_resolver(&scope);
        match self.program.execute(&context) {
            Ok(value) => read(value).ok_or_else(|| self.fault(otherwise)),
            // The library's own messages quote values, which may be secret.
            Err(ExecutionError::NoSuchKey(key)) if self.source.contains(key.as_str()) => {
                Err(self.fault(&format!("finds no `{key}`")))
            }
            Err(ExecutionError::IterationBudgetExceeded { .. }) => Err(self.fault("has too many items to go through")),
            Err(_) => Err(self.fault("meets a value of the wrong type, or none")),
        }
    }
}
