//! The `models` setting: which models the engine loads, and how it may run them.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_yaml::Value;

use crate::TensorSpec;

/// The most models that one engine holds, declared and shared together.
pub const MAX_MODELS: usize = 64;
/// The most requests that a batch or a model's queue can be set to hold.
const MAX_COUNT: u32 = 1024;
const MAX_NAME: usize = 63;

/// A model that the engine loads by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredModel {
    /// What callers ask for.
    pub name: String,
    /// The `module:function` that returns it.
    pub function: String,
    /// How it may be run.
    pub options: ModelOptions,
}

/// How a model may be run. `gpuslice.share` takes the same options.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct ModelOptions {
    /// Whether to batch. With `None`, where that cannot change an answer.
    pub batch: Option<bool>,
    /// Whether to replay CUDA graphs where that cannot change an answer. `None` is yes.
    pub graphs: Option<bool>,
    /// The most rows in a batch of several requests.
    pub max_batch: u32,
    /// The most requests that wait.
    pub max_queue: u32,
    /// Whether it gets tensors even from a caller that sent arrays. A module does, unless it asks for `arrays`.
    pub tensors: bool,
    /// Whether a module gets arrays as they were sent.
    pub arrays: bool,
    /// What gRPC callers must send, in the order of the model's arguments.
    pub inputs: Vec<TensorSpec>,
    /// What they get, in the order of its results.
    pub outputs: Vec<TensorSpec>,
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            batch: None,
            graphs: None,
            max_batch: 32,
            max_queue: MAX_COUNT,
            tensors: false,
            arrays: false,
            inputs: Vec::new(),
            outputs: Vec::new(),
        }
    }
}

impl ModelOptions {
    /// Refuses a count that is out of range, and options that contradict each other.
    pub fn check(&self) -> Result<(), String> {
        if self.tensors && self.arrays {
            return Err("tensors and arrays are both true; choose what an array should arrive as".into());
        }
        for (name, count) in [("max-batch", self.max_batch), ("max-queue", self.max_queue)] {
            if !(1..=MAX_COUNT).contains(&count) {
                return Err(format!("{name} is {count}; write a number from 1 to {MAX_COUNT}"));
            }
        }
        Ok(())
    }
}

/// Refuses a name that would not be safe in a label, a file name and a command.
pub fn check_model_name(name: &str) -> Result<(), String> {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if plain && (1..=MAX_NAME).contains(&name.len()) {
        return Ok(());
    }
    Err(format!("{name:?} is not a model's name; use up to {MAX_NAME} letters, digits, '.', '_' and '-'"))
}

/// Reads a YAML map of name to `module:function`, or to a map of `function` and options.
pub(crate) fn parse(text: &str) -> Result<Vec<DeclaredModel>, String> {
    let read = |text: &str| {
        serde_yaml::from_str::<Value>(text.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("it is not valid YAML ({error}){}", unseen(text)))
    };
    let document = match read(text)? {
        Value::String(quoted) => read(&quoted)?,
        other => other,
    };
    let entries = document.as_mapping().filter(|entries| !entries.is_empty()).ok_or(
        "it is not a map; write a line for each model, such as `resnet: models:build`, with a space after the name's colon",
    )?;
    entries.iter().map(|(name, entry)| declared(name, entry)).collect()
}

/// Advice about the characters that break YAML and look like spaces.
fn unseen(text: &str) -> &'static str {
    let advice = [
        ('\t', "; indent with spaces, not tabs"),
        ('\u{a0}', "; it has a no-break space, so type that line again"),
    ];
    advice.into_iter().find(|(character, _)| text.contains(*character)).map_or("", |(_, advice)| advice)
}

/// The text that [`parse`] reads back as `models`.
pub(crate) fn encode(models: &[DeclaredModel]) -> String {
    let entries = models.iter().map(|model| {
        let mut entry = serde_json::json!(model.options);
        entry["function"] = model.function.as_str().into();
        format!("{:?}: {entry}", model.name)
    });
    format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
}

fn declared(name: &Value, entry: &Value) -> Result<DeclaredModel, String> {
    let name = name.as_str().ok_or("a model's name is not text; put it in quotes")?.trim();
    check_model_name(name)?;
    let about = |problem: &dyn fmt::Display| format!("{name}: {problem}");
    let (function, options) = match entry.clone() {
        Value::Mapping(mut options) => {
            let function = options.remove("function").unwrap_or_default();
            options.values_mut().for_each(unquote);
            let options = serde_yaml::to_string(&options).and_then(|text| serde_yaml::from_str(&text));
            (function, options.map_err(|error| about(&without_position(&error)))?)
        }
        function => (function, ModelOptions::default()),
    };
    options.check().map_err(|problem| about(&problem))?;
    let function = function.as_str().and_then(function_name).ok_or_else(|| {
        about(&"it needs a function, written as module:function, such as models.vision:build")
    })?;
    Ok(DeclaredModel { name: name.into(), function, options })
}

/// Annotations teach people to quote numbers and booleans.
fn unquote(value: &mut Value) {
    let inner = value.as_str().and_then(|text| serde_yaml::from_str::<Value>(text).ok());
    if let Some(plain @ (Value::Bool(_) | Value::Number(_))) = inner {
        *value = plain;
    }
}

/// The error names the option. Its position is in our rewriting of the text, and would mislead.
fn without_position(error: &serde_yaml::Error) -> String {
    error.to_string().split(" at line ").next().unwrap_or_default().into()
}

fn function_name(text: &str) -> Option<String> {
    let is_identifier = |word: &str| {
        word.starts_with(|c: char| !c.is_numeric()) && word.chars().all(|c| c.is_alphanumeric() || c == '_')
    };
    let (module, function) = text.split_once(':')?;
    let parts = [module.trim(), function.trim()];
    parts.iter().all(|part| part.split('.').all(is_identifier)).then(|| parts.join(":"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "resnet: models.vision:build\nbert:\n  function: text:load\n  batch: false\n  \
                         max-batch: 8\n  inputs:\n    - ids INT64[-1,-1]\n";

    #[test]
    fn the_way_a_file_was_saved_changes_nothing() {
        let expected = parse(PLAIN).unwrap();
        assert_eq!(expected[0].function, "models.vision:build");
        assert_eq!((expected[1].options.batch, expected[1].options.max_batch), (Some(false), 8));
        let indented: String = PLAIN.lines().map(|line| format!("   {line}  \n")).collect();
        let quoted = PLAIN.replace("text:load", "' text : load '").replace('8', "\"8\"");
        for text in [
            PLAIN.replace('\n', "\r\n"),
            PLAIN.replace('\n', "\r"),
            PLAIN.replace('\n', " # é\n"),
            format!("---\n{}", PLAIN.replace("false", "FALSE")),
            format!("\u{feff}{PLAIN}"),
            PLAIN.replace(": ", "  :   "),
            format!("{PLAIN:?}"),
            quoted.replace("false", "'false'"),
            indented,
            encode(&expected),
        ] {
            assert_eq!(parse(&text).as_ref(), Ok(&expected), "{text:?}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("resnet:models:build", "a space after the name's colon"),
            ("", "not a map"),
            ("a: m:f\na: m:g", "duplicate entry"),
            ("a: models.build", "a: it needs a function"),
            ("a: m:$(HOME)", "a: it needs a function"),
            ("a: {batch: true}", "a: it needs a function"),
            ("a b: m:f", "\"a b\" is not a model's name"),
            ("1: m:f", "put it in quotes"),
            ("a: {function: 'm:f', maxbatch: 3}", "unknown field `maxbatch`"),
            ("a: {function: 'm:f', max-batch: 0}", "max-batch is 0"),
            ("a: {function: 'm:f', arrays: true, tensors: true}", "both true"),
            ("a: {function: 'm:f', batch: maybe}", "batch: invalid type"),
            ("a: {function: 'm:f', inputs: ['x FLOAT[1]']}", "FP32"),
            ("a: {function: 'm:f', max-batch: }", "max-batch: invalid type"),
            ("a: m:f\n\tb: m:g", "not tabs"),
            ("a:\u{a0}m:f\nb: m:g", "no-break space"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.contains(cause), "{text:?}: {message}");
        }
    }
}
