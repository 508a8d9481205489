"""Classifiers and embedding models, saved and loaded again by the libraries that people train them with."""

import json
import zlib
from pathlib import Path

import peft
import torch
import transformers
from tokenizers import processors

from .tiny_models import EXACT, NOT_TEXT, build_tokenizer

AUTO = {
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "FEATURE_EXTRACTION": transformers.AutoModel,
}
TARGETS = rf"(?!{NOT_TEXT}).*\.([qvo]_proj|qkv_proj|c_attn|out_proj)"
PROMPTS = {"query": "cold water near ", "document": ""}


def lora_config(folder: Path, task: str | None, **options) -> peft.LoraConfig:
    torch.manual_seed(zlib.crc32(folder.name.encode()))
    return peft.LoraConfig(task_type=task, target_modules=TARGETS, init_lora_weights=False, **options)


@torch.no_grad()
def save_adapter(base: Path, folder: Path, task: str, tokenizer=None, **config):
    """Returns the model, as PEFT loads it again. The folder gets a config.json only if that has something to say."""

    def load():
        model = AUTO[task].from_pretrained(base, **EXACT, **config)
        if tokenizer is not None:
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            model.config.pad_token_id = tokenizer.pad_token_id
        return model

    lora = lora_config(folder, task)
    model = peft.get_peft_model(load(), lora)
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.normal_(0, 0.3 * weight.shape[-1] ** -0.5)
    model.save_pretrained(folder, save_embedding_layers=tokenizer is not None)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if tokenizer is not None or config.keys() - {"num_labels"}:
        model.config.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(load(), folder).eval()


def closing_tokenizer():
    """It ends each text with its end token, as Qwen3-Embedding's does."""
    tokenizer, ends = build_tokenizer(), [("<s>", 1), ("</s>", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return tokenizer


def save_embedder(base: Path, folder: Path, mode: str, *, adapter=True, normalise=True, chat=False, **settings):
    """Returns the model, as sentence-transformers loads it again."""
    from sentence_transformers import SentenceTransformer  # it takes seconds to import
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    plain = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
    modality = {} if chat else {"modality_config": plain, "module_output_name": "token_embeddings"}
    body = Transformer(str(base), model_kwargs={"dtype": torch.float32}, **modality)
    task = settings.pop("task", "FEATURE_EXTRACTION")
    pooling = Pooling(body.get_embedding_dimension(), mode, settings.pop("include_prompt", True))
    modules = [body, pooling, *[Normalize()] * normalise]
    model = SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu", **settings)
    if adapter:
        model.add_adapter(lora_config(folder, task))
    model.save_pretrained(str(folder), create_model_card=False)
    if mode == "lasttoken":
        closing_tokenizer().save_pretrained(folder)
    return load_embedder(folder)


def load_embedder(folder: Path):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})


def edit_json(file: Path, **fields) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def as_published(folder: Path) -> None:
    """Rewrites a last-token model's files in the form that sentence-transformers wrote before version 5.4."""
    modules = json.loads((folder / "modules.json").read_text())
    for module in modules:
        module["type"] = f"sentence_transformers.models.{module['type'].rpartition('.')[2]}"
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 150, "do_lower_case": True}))
