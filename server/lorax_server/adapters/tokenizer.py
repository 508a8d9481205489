"""Reduces an adapter's `tokenizer.json` to the tokens in which it differs from the base's.

A tokenizer's steps are a program: a normaliser can multiply a text's length, and a pattern can backtrack for hours. So
an adapter's steps are only ever compared, as JSON, with the base's and `stock_steps`. The router gets none of them:

    added_tokens  those that the base lacks, or all of them if there is a `model`
    prefix        the ids that go before a prompt, if they are not the base's
    suffix        likewise those after a text that is embedded or classified. A prompt to be continued gets none
    cuts_left     for such a text too, whether the file truncates on the left, if the base's does otherwise
    prefix_space  `add_prefix_space` for the base's byte-level step, if it is not the base's
    steps         our own copy of the stock steps that it has, if it lacks the base's
    model         the BPE model, if its vocabulary or merges are not the base's
"""

import hashlib
import json
import threading
from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import Any, Final

from lorax_server.adapters.config import parse_json
from lorax_server.adapters.stock_steps import stock_steps
from lorax_server.errors import UserError
from lorax_server.model.files import TOKENIZER, TOKENIZER_CONFIG

# Gemma 3's file, among the largest, has 32 MiB and two million values. A parsed value takes up to 100 bytes.
MAX_FILE_BYTES: Final = 64 << 20
MAX_VALUES: Final = 4_000_000
MAX_PIECES: Final = 1 << 19
MAX_MERGES: Final = 1 << 20
MAX_PIECE_BYTES: Final = 1024
MAX_PREFIX_TOKENS: Final = 8
REMEMBERED_FILES: Final = 256
MAX_REMEMBERED_BYTES: Final = 256 << 10
SEQUENCES: Final = ("normalizers", "pretokenizers", "processors", "decoders")
# Without its file, an adapter would be served, but with other tokens than it was trained on.
OWN_BASE: Final = "train it with the base's tokenizer, or merge it into the base and serve that with --model-id"

Json = dict[str, Any]


def parse_bounded(name: str, content: bytes) -> Json:
    if len(content) > MAX_FILE_BYTES or sum(map(content.count, b"[{,")) > MAX_VALUES:
        raise UserError(f"{name} is over the limit of {MAX_FILE_BYTES >> 20} MiB or {MAX_VALUES:,} values; remove it")
    return parse_json(name, content)


def padding_token(tokenizer_config: bytes) -> str | None:
    named = parse_bounded(TOKENIZER_CONFIG, tokenizer_config).get("pad_token")
    text = named.get("content") if isinstance(named, dict) else named
    return text if isinstance(text, str) else None


class TokenizerFile:
    """A `tokenizer.json`, in a form that is the same whichever version of the library saved it."""

    def __init__(self, fields: Json) -> None:
        self.added = {int(token["id"]): _added_token(token) for token in fields.get("added_tokens") or []}
        model = fields["model"]
        self.vocabulary = model["vocab"]
        self.merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges") or []]
        self.options = {name: value for name, value in model.items() if name not in ("vocab", "merges")}
        self._take_steps(fields)
        self.decoder = [step["type"] == "ByteLevel" or step for step in _steps(fields.get("decoder"))]
        self.processors = [step for step in _steps(fields.get("post_processor")) if step["type"] != "ByteLevel"]
        self.cuts_left = (fields.get("truncation") or {}).get("direction") == "Left"

    def _take_steps(self, fields: Json) -> None:
        self.normalizer, self.pre_tokenizer = _steps(fields.get("normalizer")), _steps(fields.get("pre_tokenizer"))
        self.prefix_space = any(step.get("add_prefix_space") for step in self.pre_tokenizer)

    def with_steps(self, steps: Json) -> "TokenizerFile":
        changed = copy(self)
        changed._take_steps(steps)
        return changed

    def splits_as(self, form: "TokenizerFile") -> bool:
        pre_tokenizers = form.pre_tokenizer, form.pre_tokenizer_with(self.prefix_space)
        return self.normalizer == form.normalizer and self.pre_tokenizer in pre_tokenizers

    def pre_tokenizer_with(self, prefix_space: bool) -> list[Json]:
        changed = {"add_prefix_space": prefix_space}
        return [_without_off(step | changed) if step["type"] == "ByteLevel" else step for step in self.pre_tokenizer]


class BaseTokenizer:
    """Safe on many threads. Nothing is parsed until an adapter needs it."""

    def __init__(self, built: bytes, published: bytes) -> None:
        """`built` is as transformers rebuilds it. Either may be empty."""
        self._contents = [content for content in (built, published) if content]
        self._parsing = threading.Lock()  # one file at a time, which bounds the memory
        self._reduced: dict[tuple[bytes, bool], bytes] = {}

    def id_of(self, text: str) -> int | None:
        return self._ids.get(text)

    def has_token(self, token: int, text: str) -> bool:
        return self.id_of(text) == token

    def lacks_prefix_space(self) -> bool:
        """Whether `add_prefix_space=True` would change it."""
        return any(form.pre_tokenizer_with(True) != form.pre_tokenizer for form in self._forms[:1])

    def reduce(self, content: bytes, with_suffix: bool = False) -> bytes:
        """Empty if the adapter's file adds nothing."""
        key = hashlib.sha256(content).digest(), with_suffix
        if (reduced := self._reduced.get(key)) is None:
            with self._parsing:
                reduced = self._reduced[key] if key in self._reduced else self._reduce(content, with_suffix)
                if len(self._reduced) >= REMEMBERED_FILES:
                    self._reduced.clear()
                if len(reduced) <= MAX_REMEMBERED_BYTES:
                    self._reduced[key] = reduced
        return reduced

    @cached_property
    def _forms(self) -> list[TokenizerFile]:
        """The first is the one that is served."""
        forms = [TokenizerFile(json.loads(content)) for content in self._contents]
        if len(forms) == 2 and (forms[0].vocabulary, forms[0].merges) == (forms[1].vocabulary, forms[1].merges):
            forms[1].vocabulary, forms[1].merges = forms[0].vocabulary, forms[0].merges  # to hold them once
        return forms

    @cached_property
    def _ids(self) -> dict[str, int]:
        if not self._forms:
            return {}
        ids = self._forms[0].vocabulary
        if not isinstance(ids, dict):  # a Unigram model lists its pieces with their scores
            ids = {text: token for token, (text, _) in enumerate(ids)}
        return ids | {token["content"]: token["id"] for token in self._forms[0].added.values()}

    def _reduce(self, content: bytes, with_suffix: bool) -> bytes:
        forms, fields = self._forms, parse_bounded(TOKENIZER, content)
        try:
            own = TokenizerFile(fields)
            if stock := _stock_steps_of(own, forms):
                forms = [form.with_steps(stock) for form in forms]
            _check_steps(own, forms)
            reduced = _differences(own, forms, with_suffix) | ({"steps": stock} if stock else {})
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise UserError(
                f"{TOKENIZER} does not hold a model and its added tokens properly; save it again or remove it"
            ) from None
        return json.dumps(reduced, separators=(",", ":")).encode() if reduced else b""


def tokenize_alike(one: Mapping[str, bytes], other: Mapping[str, bytes]) -> bool:
    """Of two adapters' own text files. Their added tokens are not compared."""
    first, second = (json.loads(text.get(TOKENIZER, b"{}")) for text in (one, other))
    return all(first.get(key) == second.get(key) for key in ("model", "prefix", "suffix", "prefix_space", "steps"))


def _stock_steps_of(own: TokenizerFile, forms: list[TokenizerFile]) -> Json | None:
    is_byte_level = any(step["type"] == "ByteLevel" for form in forms for step in form.pre_tokenizer)
    if not is_byte_level or any(map(own.splits_as, forms)):
        return None
    return next((steps for steps in stock_steps() if own.splits_as(forms[0].with_steps(steps))), None)


def _check_steps(own: TokenizerFile, forms: list[TokenizerFile]) -> None:
    if all(form.normalizer != own.normalizer for form in forms):
        raise _not_the_bases("normalizer")
    if not any(map(own.splits_as, forms)):
        ours, bases = ([step.get("prepend_scheme") for step in it.pre_tokenizer] for it in (own, forms[0]))
        raise _not_the_bases("pre_tokenizer", "add_prefix_space" if any(ours) and any(bases) and ours != bases else "")
    if not any(form.decoder == own.decoder for form in forms):
        raise _not_the_bases("decoder")
    for name in own.options | forms[0].options:
        # The library's versions write an option that is off as null, "" or false, or leave it out.
        if (own.options.get(name) or None) not in [form.options.get(name) or None for form in forms]:
            raise _not_the_bases(f"model.{name:.80}")


def _not_the_bases(step: str, setting: str = "") -> UserError:
    cause = f" (it was saved with another `{setting}`)" if setting else ""
    return UserError(
        f"the `{step}` in its {TOKENIZER} is not the base model's{cause}, and an adapter may only bring tokens; "
        f"{OWN_BASE}"
    )


def _differences(own: TokenizerFile, forms: list[TokenizerFile], with_suffix: bool) -> Json:
    found: Json = {}
    added = own.added.values()
    if any((form.vocabulary, form.merges) == (own.vocabulary, own.merges) for form in forms):
        if new := [token for token in added if all(form.added.get(token["id"]) != token for form in forms)]:
            found["added_tokens"] = new
    else:
        found |= {"added_tokens": list(added), "model": _own_model(own, forms[0])}
    if all(form.processors != own.processors for form in forms):
        for side in ("prefix", "suffix")[: 1 + with_suffix]:
            if (ids := _added_ids(own.processors, side)) is None:
                raise _not_the_bases("post_processor")
            if ids != _added_ids(forms[0].processors, side):
                found[side] = ids
    if own.prefix_space != forms[0].prefix_space and all(form.pre_tokenizer != own.pre_tokenizer for form in forms):
        found["prefix_space"] = own.prefix_space
    if with_suffix and own.cuts_left != forms[0].cuts_left:
        found["cuts_left"] = own.cuts_left
    return found


def _own_model(own: TokenizerFile, served: TokenizerFile) -> Json:
    """BPE takes about the same time whatever its merges are. Other models make no such promise."""
    if served.options.get("type", "BPE") != "BPE":
        raise _not_the_bases("model.vocab")
    pieces = {piece: int(token) for piece, token in own.vocabulary.items()}
    too_long = any(len(piece.encode()) > MAX_PIECE_BYTES for piece in pieces)
    if too_long or len(pieces) > MAX_PIECES or len(own.merges) > MAX_MERGES:
        raise UserError(
            f"the vocabulary in its {TOKENIZER} is over the limit of {MAX_PIECES:,} tokens of {MAX_PIECE_BYTES:,} "
            f"bytes each, and {MAX_MERGES:,} merges; {OWN_BASE}"
        )
    if not all(left in pieces and right in pieces for left, right in own.merges):
        raise ValueError("a merge of tokens that are not in the vocabulary")
    return served.options | {"vocab": pieces, "merges": own.merges}


def _added_ids(processors: list[Json], side: str) -> list[int] | None:
    """`None` unless all that they do is to put a few tokens around the text."""
    if not processors:
        return []
    template = processors[0]
    if len(processors) > 1 or template["type"] != "TemplateProcessing":
        return None
    texts = [place for place, piece in enumerate(template["single"]) if "Sequence" in piece]
    if len(texts) != 1:
        return None
    pieces = template["single"][: texts[0]] if side == "prefix" else template["single"][texts[0] + 1 :]
    if len(pieces) > MAX_PREFIX_TOKENS:
        return None
    names = [piece["SpecialToken"]["id"] for piece in pieces]
    ids = [int(token) for name in names for token in template["special_tokens"][name]["ids"][: MAX_PREFIX_TOKENS + 1]]
    return ids if len(ids) <= MAX_PREFIX_TOKENS else None


def _added_token(token: Json) -> Json:
    flags = {name: bool(token.get(name)) for name in ("single_word", "lstrip", "rstrip", "normalized", "special")}
    if not isinstance(token["content"], str):
        raise TypeError("a token's content is not text")
    return {"id": int(token["id"]), "content": token["content"]} | flags


def _steps(step: Json | None) -> list[Json]:
    """Sequences are flattened, and defaults are filled in."""
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for name in SEQUENCES for each in step.get(name) or [] for inner in _steps(each)]
    if step["type"] == "ByteLevel":
        step = {"use_regex": True} | step | {"trim_offsets": None}
    elif step["type"] == "Metaspace":
        scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
        step = {"split": True} | step | {"prepend_scheme": scheme, "add_prefix_space": None, "str_rep": None}
    return [_without_off(step)]


def _without_off(step: Json) -> Json:
    return {name: value for name, value in step.items() if value is not None and value is not False}
