//! vLLM's and SGLang's flags that say what the base model is for.

use clap::Args;

#[derive(Args)]
pub struct Task {
    /// With `embed`, a model that was not made for embeddings gives them too: its last token's state, normalised
    #[arg(long, value_name = "TASK", default_value = "auto", ignore_case = true)]
    #[arg(value_parser = ["auto", "none", "embed", "classify"])]
    convert: String,
    /// `pooling` makes `embed` the default of --convert
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = ["auto", "generate", "pooling"])]
    runner: String,
    /// vLLM's older form of --convert
    #[arg(long, default_value = "auto", ignore_case = true)]
    #[arg(value_parser = ["auto", "generate", "embed", "embedding", "classify"])]
    task: String,
    /// SGLang's form of `--convert embed`
    #[arg(long)]
    is_embedding: bool,
}

impl Task {
    /// Whether the base model must embed, whatever it was made for.
    pub fn embeds(&self, notices: &mut Vec<String>) -> bool {
        let [convert, runner, task] = [&self.convert, &self.runner, &self.task].map(|it| it.to_lowercase());
        for (flag, _) in [("convert", &convert), ("task", &task)].into_iter().filter(|(_, it)| *it == "classify") {
            notices.push(format!(
                "`--{flag} classify` has no effect: only adapters classify, so name a SEQ_CLS adapter in each request"
            ));
        }
        let is_implied = runner == "pooling" && convert == "auto" && task == "auto";
        convert == "embed" || task.starts_with("embed") || self.is_embedding || is_implied
    }
}
