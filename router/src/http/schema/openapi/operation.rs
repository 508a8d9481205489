//! What the document says of one method on one path.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::notes::describe;
use crate::error::Result;
use crate::http::failure::{AnthropicError, Api, NativeError, OpenAiError};
use crate::http::schema::fields::Fields;

type SchemaMaker = fn(&mut SchemaGenerator) -> Schema;

pub struct Operation {
    fixed: Value,
    bodies: Vec<Body>,
    answers: Vec<SchemaMaker>,
    event: Option<SchemaMaker>,
    errors: Vec<Api>,
}

struct Body {
    name: &'static str,
    schema: Value,
    example: Value,
}

impl Operation {
    /// It takes nothing and answers with an empty 200, until more is said.
    pub fn new(id: &str, summary: &str) -> Self {
        let fixed = json!({"operationId": id, "summary": summary, "responses": {"200": {"description": "Success."}}});
        Self { fixed, bodies: Vec::new(), answers: Vec::new(), event: None, errors: Vec::new() }
    }

    /// A JSON body with the fields that `parse` takes from `example`, which it must accept. Repeat it for more forms.
    pub fn body<T>(mut self, name: &'static str, parse: fn(Fields) -> Result<T>, example: Value) -> Self {
        self.bodies.push(Body { name, schema: describe(parse, &example), example });
        self
    }

    /// A body of files: the required fields, each with its description, and the optional ones.
    pub fn multipart(mut self, files: &[(&str, &str)], optional: &[&str]) -> Self {
        let file = |about| json!({"type": "string", "format": "binary", "description": about});
        let all = files.iter().copied().chain(optional.iter().map(|&name| (name, "The file of this name.")));
        let properties: Map<_, _> = all.map(|(name, about)| (name.to_owned(), file(about))).collect();
        let required: Vec<_> = files.iter().map(|(name, _)| name).collect();
        let schema = json!({"type": "object", "required": required, "properties": properties});
        self.fixed["requestBody"] = json!({"required": true, "content": {"multipart/form-data": {"schema": schema}}});
        self
    }

    pub fn path_parameter(mut self, name: &str, about: &str) -> Self {
        let schema = json!({"type": "string", "minLength": 1});
        self.fixed["parameters"] =
            json!([{"name": name, "in": "path", "required": true, "description": about, "schema": schema}]);
        self
    }

    /// Repeat it for more forms.
    pub fn answers<T: JsonSchema>(mut self) -> Self {
        self.answers.push(SchemaGenerator::subschema_for::<T>);
        self
    }

    pub fn answers_text(mut self) -> Self {
        self.fixed["responses"]["200"]["content"]["text/plain"] = json!({"schema": {"type": "string"}});
        self
    }

    /// Server-sent events, each with a `T` as its data.
    pub fn streams<T: JsonSchema>(self) -> Self {
        Self { event: Some(SchemaGenerator::subschema_for::<T>), ..self }
    }

    /// For a route whose errors may have another form than its path suggests.
    pub fn also_fails_as(mut self, api: Api) -> Self {
        self.errors.push(api);
        self
    }

    /// Adds the schemas that it refers to to `schemas`.
    pub(super) fn write(self, api: Api, schemas: &mut SchemaGenerator) -> Value {
        let mut operation = self.fixed;
        operation["tags"] = json!([match api {
            Api::Native => "LoRAX",
            Api::OpenAi => "OpenAI and vLLM",
            Api::Anthropic => "Anthropic",
        }]);

        let (mut bodies, mut examples) = (Vec::new(), Map::new());
        for Body { name, schema, example } in self.bodies {
            schemas.definitions_mut().insert(name.to_owned(), schema);
            bodies.push(json!({"$ref": format!("#/components/schemas/{name}")}));
            examples.insert(name.to_owned(), json!({"value": example}));
        }
        if let Some(schema) = any_of(bodies) {
            let content = json!({"application/json": {"schema": schema, "examples": examples}});
            operation["requestBody"] = json!({"required": true, "content": content});
        }

        let success = &mut operation["responses"]["200"];
        if let Some(schema) = any_of(self.answers.iter().map(|make| make(schemas).to_value()).collect()) {
            success["content"]["application/json"] = json!({"schema": schema});
        }
        if let Some(make) = self.event {
            // OpenAPI 3.1 has no way to describe a stream's items. This is 3.2's, as an extension.
            let data =
                json!({"type": "string", "contentMediaType": "application/json", "contentSchema": make(schemas)});
            let item = json!({"type": "object", "properties": {"data": data}});
            success["content"]["text/event-stream"] = json!({"x-itemSchema": item});
        }

        let errors = [api].into_iter().chain(self.errors).map(|api| match api {
            Api::Native => schemas.subschema_for::<NativeError>().to_value(),
            Api::Anthropic => schemas.subschema_for::<AnthropicError>().to_value(),
            Api::OpenAi => schemas.subschema_for::<OpenAiError>().to_value(),
        });
        let content = json!({"application/json": {"schema": any_of(errors.collect())}});
        operation["responses"]["4XX"] =
            json!({"description": "Refused: the cause, then the remedy.", "content": content});
        operation["responses"]["5XX"] = json!({"description": "Not ready, or failed.", "content": content});
        operation
    }
}

fn any_of(mut schemas: Vec<Value>) -> Option<Value> {
    if schemas.len() > 1 { Some(json!({"anyOf": schemas})) } else { schemas.pop() }
}
