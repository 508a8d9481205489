"""Reads sentence-transformers' files, a base's or an adapter's, into the `Embedder` that the router follows."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from lorax_server.errors import UserError
from lorax_server.model.files import (
    EMBEDDER_CONFIG,
    EMBEDDER_FILES,
    MODEL_CONFIG,
    MODULES,
    POOLING_CONFIG,
    TOKENIZER_CONFIG,
    TRANSFORMER_CONFIG,
)
from lorax_server.pb.loader_pb2 import Embedder, Head

MAX_FILE_BYTES: Final = 64 << 10  # of the file with the prompts, which the router keeps for each adapter
# By their names since version 5.4. Before, each had a switch, whose name ends as given here.
MODES: Final = {
    "lasttoken": (Embedder.LAST_TOKEN, "lasttoken"),
    "mean": (Embedder.MEAN, "mean_tokens"),
    "mean_sqrt_len_tokens": (Embedder.MEAN_SQRT_LENGTH, "mean_sqrt_len_tokens"),
    "weightedmean": (Embedder.WEIGHTED_MEAN, "weightedmean_tokens"),
    "max": (Embedder.MAX, "max_tokens"),
}


def default_head(hidden: int) -> Head:
    """For what was trained for embeddings, but has none of the files. It is vLLM's choice too."""
    return Head(embedder=Embedder(mode=Embedder.LAST_TOKEN, normalise=True, width=hidden))


def head_of_base(folder: Path, hidden: int, must_embed: bool) -> Head:
    names = (*EMBEDDER_FILES, TOKENIZER_CONFIG, MODEL_CONFIG)
    files = {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
    if MODULES in files:
        head = head_in(files, hidden)
        if must_embed and head.cannot_embed:
            raise UserError(f"the flags ask for embeddings, which the model cannot give: {head.cannot_embed}")
        return head
    architecture = str((json.loads(files[MODEL_CONFIG]).get("architectures") or [""])[0])
    is_bare = architecture.endswith("Model") and "LMHead" not in architecture
    return default_head(hidden) if is_bare or must_embed else Head()


def head_in(files: Mapping[str, bytes], hidden: int) -> Head:
    """A fault fails only the requests for embeddings, since the model may still generate."""
    try:
        return Head(embedder=_embedder(files, hidden))
    except UserError as error:
        return Head(cannot_embed=str(error))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return Head(cannot_embed="its sentence-transformers files are not as that library writes them; save them again")


def _embedder(files: Mapping[str, bytes], hidden: int) -> Embedder:
    def read(name: str) -> Any:
        return json.loads(files.get(name, b"{}"))

    modules = sorted(read(MODULES), key=lambda module: module["idx"])
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UserError(
            f"its {MODULES} lists {', '.join(kinds)!r:.200}; use a model that has only Transformer, Pooling and "
            "perhaps Normalize"
        )
    if f"{modules[1]['path']}/config.json" != POOLING_CONFIG or POOLING_CONFIG not in files:
        raise UserError(f"its {MODULES} lists a Pooling, but there is no {POOLING_CONFIG}; save or push that too")
    if len(files.get(EMBEDDER_CONFIG, b"")) > MAX_FILE_BYTES:
        raise UserError(f"its {EMBEDDER_CONFIG} is over {MAX_FILE_BYTES >> 10} KiB; keep fewer or shorter prompts")
    pooling, transformer, settings = read(POOLING_CONFIG), read(TRANSFORMER_CONFIG), read(EMBEDDER_CONFIG)
    processing = transformer.get("processing_kwargs") or {}
    opens_turn = processing.get("chat_template", {}).pop("add_generation_prompt", False)
    if any(processing.values()) or transformer.get("query_expansion"):
        raise UserError(f"its {TRANSFORMER_CONFIG} sets processing_kwargs or query_expansion; save it without them")
    prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    longest = transformer.get("max_seq_length") or read(TOKENIZER_CONFIG).get("model_max_length")
    return Embedder(
        mode=_mode(pooling),
        normalise=len(kinds) == 3,
        width=hidden,
        dimensions=min(settings.get("truncate_dim") or hidden, hidden),
        prompts=prompts,
        default_prompt=prompts[name] if (name := settings.get("default_prompt_name")) else "",
        excludes_prompt=not pooling.get("include_prompt", True),
        max_tokens=int(longest) if longest and longest < 2**32 else None,
        lower_case=bool(transformer.get("do_lower_case")),
        as_chat="message" in transformer.get("modality_config", {}),
        add_generation_prompt=bool(opens_turn),
    )


def _mode(pooling: dict[str, Any]) -> Embedder.Mode:
    by_switch = {f"pooling_mode_{switch}": name for name, (_, switch) in MODES.items()}
    switched = [by_switch.get(key, key) for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    named = pooling.get("pooling_mode") or switched or "mean"
    name, *others = [named] if isinstance(named, str) else named
    if others or name not in MODES:
        raise UserError(f"its {POOLING_CONFIG} pools by {named!r:.200}; use a model with one of: {', '.join(MODES)}")
    return MODES[name][0]
