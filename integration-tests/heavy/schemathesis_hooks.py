"""Loaded by Schemathesis, to take its requests deeper and keep them short."""

import copy
import json
import os
import zlib
from pathlib import Path

import schemathesis

ADAPTER = Path(os.environ["FUZZ_ADAPTER"])
POOLING_ROUTES = {"/v1/embeddings", "/embed", "/classify", "/classify_batch"}
EXAMPLE_TOKENS, FEW_TOKENS = 20, 3
FILES = {"config": "adapter_config.json", "weights": "adapter_model.safetensors"}


@schemathesis.hook
def before_call(context, case, kwargs):
    if not isinstance(case.body, dict):
        return
    body = case.body = copy.deepcopy(case.body)  # cases may share parts
    generates = case.path not in POOLING_ROUTES
    if generates and "inputs" in body and isinstance(body.setdefault("parameters", {}), dict):
        body["parameters"].setdefault("max_new_tokens", FEW_TOKENS)
    if generates and "input" in body:
        body.setdefault("max_output_tokens", FEW_TOKENS)
    if generates and "messages" in body:
        body.setdefault("max_tokens", FEW_TOKENS)

    # A random adapter is refused at the door, so most are swapped for one that exists.
    if (luck := zlib.crc32(ascii([body, case.path_parameters]).encode()) % 8) == 0:
        return
    shorten(body)
    shorten(body.get("parameters"))
    for holder, field in [(body, "model"), (body.get("parameters"), "adapter_id"), (body, "lora_path")]:
        if isinstance(holder, dict) and isinstance(holder.get(field), str):
            holder[field] = str(ADAPTER) if luck % 2 or field == "lora_path" else "__base_model__"
            holder.pop("adapter_source", None)
    if isinstance(parameters := body.get("parameters"), dict):
        mend_merge(parameters, keep=luck == 1)
    if case.method.upper() == "PUT" and luck % 2:
        body.update({field: (ADAPTER / name).read_bytes() for field, name in FILES.items() if field in body})


def shorten(fields):
    """Most requests vary one field of the document's example, and generating its tokens would be most of the run."""
    for name in ("max_new_tokens", "max_output_tokens", "max_tokens"):
        if isinstance(fields, dict) and fields.get(name) == EXAMPLE_TOKENS:
            fields[name] = FEW_TOKENS


def mend_merge(parameters, keep):
    """A merge of nothing, or beside `adapter_id`, would have a request refused before its other fields are read."""
    merge = parameters.get("merged_adapters")
    if not (isinstance(merge, dict) and isinstance(merge.get("ids"), list)):
        return
    if keep or merge["ids"]:
        merge["ids"] = [str(ADAPTER)] * (len(merge["ids"]) or 2)
        merge["weights"] = merge.get("weights") or [0.5] * len(merge["ids"])
        parameters.pop("adapter_id", None)
    else:
        del parameters["merged_adapters"]


@schemathesis.hook
def after_call(context, case, response):
    with open("answers.jsonl", "a") as log:
        log.write(json.dumps([case.operation.label, response.status_code, response.text[:200]]) + "\n")
