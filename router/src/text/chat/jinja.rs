//! minijinja, set up as transformers sets up Jinja.

use std::ffi::CString;
use std::sync::OnceLock;
use std::time::SystemTime;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use super::probes::Profile;
use super::{Chat, Failure, NamedTokens, dump, methods};

const NAME: &str = "template";
/// A unit is one instruction or 64 bytes. A message takes about a hundred, and the whole a fraction of a second.
const FUEL: u64 = 4_000_000;
const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Twice the largest body.
const MAX_PROMPT_BYTES: usize = 32 << 20;
const MAX_MESSAGE_LETTERS: usize = 1000;

pub struct Compiled {
    environment: Environment<'static>,
    profile: OnceLock<Profile>,
}

/// Tells the template's own refusal from its faults.
#[derive(Debug, thiserror::Error)]
#[error("raise_exception")]
struct Raised;

impl Compiled {
    pub fn new(source: &str) -> Result<Self, Failure> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Failure::Syntax(format!("it is over the limit of {} MiB", MAX_SOURCE_BYTES >> 20)));
        }
        // Jinja reads every kind of line ending as a newline.
        let source = without_generation_tags(&source.replace("\r\n", "\n").replace('\r', "\n"));
        let mut environment = environment();
        environment.add_template_owned(NAME, source).map_err(|error| Failure::Syntax(describe(&error)))?;
        Ok(Self { environment, profile: OnceLock::new() })
    }

    pub fn profile(&self) -> &Profile {
        self.profile.get_or_init(|| Profile::of(self))
    }

    pub fn render(&self, chat: &Chat, tokens: &NamedTokens) -> Result<String, Failure> {
        let tools = chat.tools.as_ref().map_or(Value::from(()), |tools| tools.iter().map(value).collect());
        let given = [
            ("messages", chat.messages.iter().map(object).collect()),
            ("tools", tools),
            ("add_generation_prompt", chat.add_generation_prompt.into()),
        ];
        let context = (tokens.iter().map(|(name, token)| (name.as_str(), Value::from(token.as_str()))))
            .chain([("documents", Value::from(()))])
            .chain(chat.variables.iter().map(|(name, it)| (name.as_str(), value(it))))
            .chain(given);
        match self.environment.get_template(NAME).and_then(|template| template.render(Value::from_pairs(context))) {
            Ok(prompt) if prompt.len() > MAX_PROMPT_BYTES => Err(Failure::OverLimit),
            rendered => rendered.map_err(|error| classify(&error)),
        }
    }
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the defaults"));
    environment.set_fuel(Some(FUEL));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    minijinja_contrib::add_to_environment(&mut environment);
    environment.remove_global("debug");

    environment.add_filter("tojson", dump::tojson);
    environment.add_function("raise_exception", |message: &Value| -> Result<Value, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message.to_string()).with_source(Raised))
    });
    environment.add_function("strftime_now", strftime_now);

    // Where minijinja and Python differ.
    environment.set_unknown_method_callback(methods::call);
    environment.set_formatter(|out, state, value| match value.as_str() {
        Some(text) => Ok(out.write_str(text)?),
        None => Ok(out.write_str(&dump::string(state, value)?)?),
    });
    environment.add_filter("string", dump::string);
    environment.add_filter("trim", |state: &State, value: &Value, letters: Option<&str>| {
        Ok(dump::string(state, value)?.trim_matches(methods::one_of(letters)).to_owned())
    });
    environment.add_filter("default", default);
    environment.add_filter("d", default);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        value.is_undefined() || value.kind() == ValueKind::Map || value.len().is_some()
    });
    environment
}

/// minijinja's takes no arguments by name.
fn default(value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let (listed, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let argument = |index: usize, name| listed.get(index).cloned().or_else(|| named.get::<Value>(name).ok());
    let also_if_false = argument(1, "boolean").is_some_and(|flag| flag.is_true());
    let is_missing = value.is_undefined() || (also_if_false && !value.is_true());
    Ok(if is_missing { argument(0, "default_value").unwrap_or_else(|| "".into()) } else { value.clone() })
}

pub fn value(json: &serde_json::Value) -> Value {
    match json {
        serde_json::Value::Null => Value::from(()),
        serde_json::Value::Bool(flag) => Value::from(*flag),
        serde_json::Value::Number(number) => number.as_i128().map_or_else(|| number.as_f64().into(), Value::from),
        serde_json::Value::String(text) => Value::from(text.as_str()),
        serde_json::Value::Array(items) => items.iter().map(value).collect(),
        serde_json::Value::Object(fields) => object(fields),
    }
}

fn object(fields: &serde_json::Map<String, serde_json::Value>) -> Value {
    Value::from_pairs(fields.iter().map(|(name, field)| (name.as_str(), value(field))))
}

/// `{% generation %}` marks the assistant's text for training. In a prompt it is only a scope.
fn without_generation_tags(source: &str) -> String {
    let mut parts = source.split("{%");
    let mut out = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let tag = part.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        out += "{%";
        match tag {
            Some("generation" | "endgeneration") => out += &part.replacen("generation", "with", 1),
            _ => out += part,
        }
    }
    out
}

fn classify(error: &Error) -> Failure {
    let causes = std::iter::successors(Some::<&dyn std::error::Error>(error), |error| error.source());
    for cause in causes.filter_map(|cause| cause.downcast_ref::<Error>()) {
        if std::error::Error::source(cause).is_some_and(|source| source.is::<Raised>()) {
            return Failure::Refused(shorten(cause.detail().unwrap_or_default()));
        }
        if cause.kind() == ErrorKind::OutOfFuel {
            return Failure::OverLimit;
        }
    }
    Failure::Failed(describe(error))
}

fn describe(error: &Error) -> String {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), shorten);
    error.line().map_or_else(|| cause.clone(), |line| format!("{cause}, in line {line}"))
}

fn shorten(message: &str) -> String {
    message.chars().take(MAX_MESSAGE_LETTERS).collect()
}

/// Python hands the format to the C library too, after filling in the three codes that it treats itself.
fn strftime_now(format: &str) -> Result<String, Error> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let microseconds = format!("{:06}", now.subsec_micros());
    let fill = |part: &str| part.replace("%f", &microseconds).replace("%z", "").replace("%Z", "");
    let format = format.split("%%").map(fill).collect::<Vec<_>>().join("%%");
    let format = CString::new(format).map_err(|_| Error::new(ErrorKind::InvalidOperation, "a format has a NUL"))?;
    let mut text = [0u8; 4096];
    // SAFETY: zeros are a valid `tm`, the format ends in NUL, and `strftime` is given the size of `text`.
    let length = unsafe {
        let mut time = std::mem::zeroed();
        libc::localtime_r(&(now.as_secs() as _), &mut time);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &time)
    };
    Ok(String::from_utf8_lossy(&text[..length]).into_owned())
}
