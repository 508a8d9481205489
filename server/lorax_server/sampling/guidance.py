"""llguidance, through the C interface that its wheel exports, loaded on first use.

Its Python classes hold the GIL while they build a tokenizer's tables, which would stop every stream for 0.3 s or more.
A call through ctypes never holds it. This module needs only the standard library, so that `trial.py` starts quickly.
"""

import ctypes
import importlib.util
import os
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from functools import cache
from typing import Any

MESSAGE_CHARACTERS = 500
PLAINER = {
    "NoExtensionBias": "no text that the model can spell fits it",
    "oneOf constraints": "`oneOf` beside `anyOf` is supported only where its choices plainly exclude each other",
}


class GrammarError(Exception):
    """The message is llguidance's reason, fit to show the user."""


class TokenizerInit(ctypes.Structure):
    """`LlgTokenizerInitV2`. It states its own size, so a later library can still read it."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", c_char_p),
        ("token_bytes", c_char_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", c_void_p),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        ("tokenize_user_data", c_void_p),
        ("slices", c_void_p),
        ("tok_eos_extra", ctypes.POINTER(c_uint32)),
        ("tok_eos_extra_count", c_uint32),
    )


class MatcherInit(ctypes.Structure):
    """`LlgConstraintInit`. The rest, with room to spare, keeps the library's defaults, which bound a mask's work."""

    _fields_ = (
        ("tokenizer", c_void_p),
        ("log_buffer_level", c_uint32),
        ("log_stderr_level", c_uint32),
        ("rest", c_size_t * 128),
    )


SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "llg_new_tokenizer_v2": (c_void_p, c_void_p, c_char_p, c_size_t),
    "llg_free_tokenizer": (None, c_void_p),
    "llg_constraint_init_set_defaults": (None, c_void_p, c_void_p),
    "llg_new_matcher": (c_void_p, c_void_p, c_char_p, c_char_p),
    "llg_clone_matcher": (c_void_p, c_void_p),
    "llg_free_matcher": (None, c_void_p),
    "llg_matcher_get_error": (c_char_p, c_void_p),
    "llg_matcher_consume_tokens": (c_int32, c_void_p, c_void_p, c_size_t),
    "llg_matcher_compute_mask_into": (c_int32, c_void_p, c_void_p, c_size_t),
}


def library_path() -> str:
    package = importlib.util.find_spec("llguidance")
    for folder in (package and package.submodule_search_locations) or ():
        for name in os.listdir(folder):
            if name.startswith("_lib.") and name.endswith(".so"):
                return os.path.join(folder, name)
    raise ImportError("structured output needs llguidance; run `pip install llguidance`")


@cache
def load(path: str) -> ctypes.CDLL:
    with open(path, "rb") as file:
        file.read()  # loading holds the GIL, so it must not be what waits for the disk
    library = ctypes.CDLL(path)
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


class Tokenizer:
    """The tables by which masks are made. Without a function that tokenises, any spelling of a text is allowed."""

    pointer = None

    def __init__(self, library: ctypes.CDLL, spellings: bytes, lengths: bytes, end_tokens: Sequence[int]) -> None:
        self.library, size = library, len(lengths) // 4
        self.mask_words = -(-size // 32)
        init = TokenizerInit(ctypes.sizeof(TokenizerInit), size, end_tokens[0], lengths, spellings)
        init.use_approximate_greedy_tokenize_fn = True
        init.tok_eos_extra, init.tok_eos_extra_count = token_array(end_tokens[1:]), len(end_tokens) - 1
        error = ctypes.create_string_buffer(MESSAGE_CHARACTERS)
        self.pointer = library.llg_new_tokenizer_v2(ctypes.byref(init), error, len(error))
        if not self.pointer:
            raise GrammarError(f"the tokenizer does not suit a grammar: {reason(error.value)}")

    def __del__(self) -> None:
        if self.pointer:
            self.library.llg_free_tokenizer(self.pointer)

    def compile(self, grammars: bytes) -> "Matcher":
        """Takes llguidance's own form: JSON with a list of `grammars`."""
        init = MatcherInit()
        self.library.llg_constraint_init_set_defaults(ctypes.byref(init), self.pointer)
        init.log_buffer_level = init.log_stderr_level = 0
        matcher = Matcher(self, self.library.llg_new_matcher(ctypes.byref(init), b"llguidance", grammars))
        matcher.check()
        matcher.mask()  # some faults show only here
        return matcher


class Matcher:
    """A grammar, and how far into it a text has come. For one thread at a time, except that any may copy it."""

    def __init__(self, tokenizer: Tokenizer, pointer: int) -> None:
        self.tokenizer, self.library, self.pointer = tokenizer, tokenizer.library, pointer
        self.words = (c_uint32 * tokenizer.mask_words)()

    def __del__(self) -> None:
        self.library.llg_free_matcher(self.pointer)

    def copy(self) -> "Matcher":
        return Matcher(self.tokenizer, self.library.llg_clone_matcher(self.pointer))

    def consume(self, tokens: Sequence[int]) -> None:
        if tokens and self.library.llg_matcher_consume_tokens(self.pointer, token_array(tokens), len(tokens)):
            self.check()

    def mask(self) -> None:
        """Sets a bit in `words` for each token that may come next."""
        if self.library.llg_matcher_compute_mask_into(self.pointer, self.words, ctypes.sizeof(self.words)):
            self.check()

    def check(self) -> None:
        if error := self.library.llg_matcher_get_error(self.pointer):
            raise GrammarError(reason(error))


def token_array(tokens: Sequence[int]) -> "ctypes.Array[c_uint32]":
    return (c_uint32 * len(tokens))(*tokens)


def reason(error: bytes) -> str:
    """Less the dump of its state that llguidance appends."""
    text = error.decode(errors="replace").partition("\n<state>")[0].partition("\n<backtrace>")[0]
    for start, plainer in PLAINER.items():
        if text.startswith(start):
            return plainer
    return " ".join(text[:MESSAGE_CHARACTERS].split())
