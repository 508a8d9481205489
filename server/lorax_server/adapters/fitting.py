"""Works out what each of PEFT's tensors does to the base. DoRA's gains and replaced rows need the base's weights."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import permutations
from typing import Final

import torch
import torch.nn.functional as F
from torch import Tensor

from lorax_server.adapters.adapter import Adapter, Factors, Rows, Vectors
from lorax_server.adapters.base import Base
from lorax_server.adapters.checks import (
    OTHER_BASE,
    Module,
    Saved,
    by_module,
    changes_fixed,
    checked_factors,
    factor_pair,
)
from lorax_server.adapters.config import CONFIG, PLAIN_LORA, LoraConfig
from lorax_server.adapters.experts import fit_experts
from lorax_server.adapters.heads import GENERATING, OwnHead
from lorax_server.adapters.names import Role
from lorax_server.adapters.text import added_tokens, check_tokens_have_rows
from lorax_server.adapters.workers import spread
from lorax_server.errors import UserError
from lorax_server.layout.extras import SPARE_COLUMNS
from lorax_server.model.checkpoint import Checkpoint

BLOCK_ROWS: Final = 256  # of a base weight, widened to float32 at a time
READ_ROWS: Final = 4 * BLOCK_ROWS  # decoding a whole quantised linear of a 70B model takes gigabytes, on each thread


def fit(
    tensors: Mapping[str, Tensor], config: LoraConfig, text: dict[str, bytes], base: Base, head: OwnHead = GENERATING
) -> Adapter:
    modules, of_experts = by_module(tensors, base, head.lacks_body)
    work, tokens = Fitting(modules, config, base, head.described.headless), added_tokens(text, base)
    check_tokens_have_rows(tokens, text, work.vocab)
    experts = fit_experts(of_experts, config, base.spec)
    rows = work.vocabulary_rows()
    if head.described.headless:
        rows.pop(base.spec.names.head, None)
    if head.rows:
        rows[base.spec.names.head] = head.rows
        work.features.add("a classifier's head")
    factors = work.factors()
    paths = [path for path, module in work.modules.items() if module.keys() != {Role.A, Role.B}]
    pairs = zip(paths, spread(lambda path: work.vectors(path, factors), paths), strict=True)
    vectors = {path: pair for path, pair in pairs if any(vector is not None for vector in pair)}
    factors |= work.replaced_linears()
    if not (factors or vectors or rows or experts):
        raise UserError(f"the adapter holds no lora_A and lora_B tensors; {PLAIN_LORA}")
    features = tuple(sorted(work.features))
    return Adapter(factors, work.vocab, vectors, rows, features, tokens, text, experts=experts, head=head.described)


class Fitting:
    def __init__(self, modules: dict[str, Module], config: LoraConfig, base: Base, headless: bool) -> None:
        self.headless = headless
        self.modules, self.config, self.base, self.spec = modules, config, base, base.spec
        self.vocabulary_layers = (self.spec.names.embedding, self.spec.names.head)
        self.features: set[str] = set()
        if modules.keys() & set(self.vocabulary_layers) and self._tied:
            self._share_table()
        self.vocab = self._vocab()

    def _share_table(self) -> None:
        """Of two tied layers, PEFT saves only the table under the LoRA, which both use. `modules_to_save` unties it."""
        for path, other in permutations(self.vocabulary_layers):
            if (saved := self._saved(path, Role.WEIGHT)) and "base_layer" in saved.name.split("."):
                self.modules.setdefault(other, {}).setdefault(Role.WEIGHT, saved)

    @cached_property
    def _checkpoint(self) -> Checkpoint | None:
        return self.base.checkpoint()

    @cached_property
    def _tied(self) -> bool:
        """A config may say so of a checkpoint whose head differs from its embedding."""
        return self.spec.tied_head and (not self._checkpoint or self._checkpoint.is_tied())

    def _base_tensor(self, path: str, role: Role) -> Tensor:
        """Without the base's weights, it returns a stand-in that differs from every saved tensor."""
        if self._checkpoint:
            return self._checkpoint.bias(path) if role is Role.BIAS else self._checkpoint.weight(path)
        return torch.tensor(torch.pi).expand(self.spec.shapes[path][: 1 if role is Role.BIAS else None])

    def _saved(self, path: str, role: Role) -> Saved | None:
        return self.modules.get(path, {}).get(role)

    def _replacement(self, path: str, role: Role) -> Tensor | None:
        """The saved tensor, or `None` if there is none or it equals the base's once that is cast to its type."""
        if not (saved := self._saved(path, role)):
            return None
        own = self._base_tensor(path, role)
        transposed = self.spec.saved_transposed and path in self.spec.linears
        tensor = saved.shaped(*own.t().shape).t() if transposed else saved.shaped(*own.shape)
        if torch.equal(own.to(tensor.dtype), tensor):
            return None
        self.features.add("bias" if role is Role.BIAS else "modules_to_save")
        return tensor

    def _vocab(self) -> int:
        """No field records a resize: the saved matrices have that many rows."""
        tables = [saved for path in self.vocabulary_layers if (saved := self._saved(path, Role.WEIGHT))]
        vocab = len(tables[0].tensor) if tables and tables[0].tensor.ndim == 2 else self.spec.vocab
        for table in tables:
            table.shaped(vocab, self.spec.hidden)
        if not tables:
            self._refuse_unsaved_resize()
        if vocab > self.spec.vocab + SPARE_COLUMNS:
            raise UserError(
                f"tensor {tables[0].name!r:.200} adds {vocab - self.spec.vocab} tokens to the base's, and the limit is "
                f"{SPARE_COLUMNS}; merge the adapter into its base, and serve that with --model-id"
            )
        if vocab > self.spec.vocab and len(tables) == 1 and not (self.headless or self._tied):
            raise UserError(
                f"tensor {tables[0].name!r:.200} adds tokens for which the other vocabulary layer has no rows; "
                "have each of the two in target_modules or modules_to_save, and save with save_embedding_layers=True"
            )
        if vocab > self.spec.vocab and self.spec.per_layer_embedding:
            raise UserError(
                f"tensor {tables[0].name!r:.200} adds tokens, for which the per-layer embedding has no rows; "
                "train with the base's unused tokens in their place, or merge the adapter into its base"
            )
        if vocab != self.spec.vocab:
            self.features.add("a resized vocabulary")
        return vocab

    def _refuse_unsaved_resize(self) -> None:
        """A vocabulary layer's LoRA shows how many tokens there were in training."""
        embedding, head = self.vocabulary_layers
        for saved, axis in ((self._saved(embedding, Role.EMBEDDING_A), 1), (self._saved(head, Role.B), 0)):
            if not saved or saved.tensor.ndim != 2 or saved.tensor.shape[axis] == self.spec.vocab:
                continue
            remedy = "save the adapter with save_embedding_layers=True"
            if self._tied and self.config.trained_tokens:
                remedy = (
                    f"train without {head} in target_modules, since PEFT saves no table for a tied head that has both "
                    "LoRA and trainable_token_indices"
                )
            raise UserError(
                f"tensor {saved.name!r:.200} has a shape for {saved.tensor.shape[axis]} tokens and the base has "
                f"{self.spec.vocab}, but no resized table was saved; if this is its base model, {remedy}"
            )

    def vocabulary_rows(self) -> dict[str, Rows]:
        """Only rows that differ from the base's are kept."""
        found: dict[str, Rows] = {}
        if self.config.trained_tokens and not any(self._saved(p, Role.TOKEN_ROWS) for p in self.vocabulary_layers):
            raise UserError(f"{CONFIG} sets trainable_token_indices, but no rows were saved; save the adapter again")
        for path, other in permutations(self.vocabulary_layers):
            rows = None
            if saved := self._saved(path, Role.WEIGHT):
                rows = self._changed_rows(saved.tensor, self._base_tensor(path, Role.WEIGHT))
            elif self.vocab > self.spec.vocab:  # of a tied pair, one layer's new rows serve both
                added = self.modules[other][Role.WEIGHT].tensor[self.spec.vocab :]
                rows = Rows(torch.arange(self.spec.vocab, self.vocab), added)
            trained = self._saved(path, Role.TOKEN_ROWS)
            if not trained and (shared := self._saved(self.spec.names.embedding, Role.TOKEN_ROWS)) and self._tied:
                trained = shared
            if trained:
                rows = _overlaid(rows, self._trained_rows(trained))
            if rows and path == self.spec.names.embedding and (eps := self.spec.embedding_norm_eps) is not None:
                # The base's rows are normed as they load, so the kernels expect the same of these.
                rows = Rows(rows.ids, F.rms_norm(rows.values.float(), (self.spec.hidden,), eps=eps))
            if rows and len(rows.ids):
                same = (
                    it for it in found.values() if all(map(torch.equal, (it.ids, it.values), (rows.ids, rows.values)))
                )
                found[path] = next(same, rows)
        return found

    def _changed_rows(self, table: Tensor, own: Tensor) -> Rows:
        shared = min(len(table), len(own))
        blocks = list(zip(table[:shared].split(BLOCK_ROWS), own[:shared].split(BLOCK_ROWS), strict=True))
        changed = spread(lambda pair: (pair[0] != pair[1].to(table.dtype)).any(1), blocks)
        ids = torch.cat([*changed, torch.ones(len(table) - shared, dtype=torch.bool)]).nonzero()[:, 0]
        if len(ids):
            self.features.add("modules_to_save")
        return Rows(ids, table if len(ids) == len(table) else table[ids])

    def _trained_rows(self, saved: Saved) -> Rows:
        self.features.add("trainable_token_indices")
        indices = self.config.token_indices(saved.trained_as)
        if len(set(indices)) < len(indices) or not all(0 <= index < self.vocab for index in indices):
            raise UserError(
                f"trainable_token_indices in {CONFIG} must be distinct ids under {self.vocab}; if tokens were added, "
                "save the adapter with save_embedding_layers=True"
            )
        ids, order = torch.tensor(indices).sort()
        return Rows(ids, saved.shaped(len(indices), self.spec.hidden)[order])

    def factors(self) -> dict[str, Factors]:
        pairs = {path: pair for path, module in self.modules.items() if (pair := factor_pair(module))}
        trained_as, found = [self.config.pattern_key(a.trained_as) for a, _ in pairs.values()], {}
        if self.spec.saved_transposed and self.config.target_parameters:
            raise UserError(
                f"{CONFIG} sets target_parameters, which transposes this model's updates; train with target_modules"
            )
        for path, rank, alpha in zip(
            pairs, self.config.rank.of(trained_as), self.config.alpha.of(trained_as), strict=True
        ):
            self._check_switches(self.modules[path], pairs[path][0])
            a, b = checked_factors(*pairs[path], rank, *self._widths(path))
            found[path] = Factors(a, b, self.config.scale(alpha, int(rank)))
        return found

    def _widths(self, path: str) -> tuple[int, int]:
        """Inputs and outputs."""
        if path in self.spec.aliases:
            projection = self.spec.modules[self.spec.aliases[path]]
            return projection.inputs, projection.outputs
        if path not in self.vocabulary_layers:
            return self.spec.shapes[path][1], self.spec.shapes[path][0]
        return (self.spec.hidden, self.vocab) if path == self.spec.names.head else (self.vocab, self.spec.hidden)

    def _check_switches(self, module: Module, a: Saved) -> None:
        for field, role, on in (
            ("use_dora", Role.MAGNITUDE, self.config.dora),
            ("lora_bias", Role.B_BIAS, self.config.b_bias),
        ):
            if on and role not in module:
                raise UserError(
                    f"{CONFIG} sets {field}, but {a.name!r:.200} has no {role.value}; save the adapter again"
                )
            if role in module and not on:
                raise UserError(
                    f"tensor {module[role].name!r:.200} needs {field}, which {CONFIG} does not set; "
                    "use the config that was saved with these weights"
                )
            self.features.update([field] if on else [])

    def vectors(self, path: str, factors: Mapping[str, Factors]) -> Vectors:
        bias, module = self._replacement(path, Role.BIAS), self.modules[path]
        if path in self.spec.fixed:
            if self._replacement(path, Role.WEIGHT) is not None and self._checkpoint:
                raise changes_fixed(module[Role.WEIGHT].name, path, self.base)
            return None, None
        if path in self.spec.vectors:
            return self._replacement(path, Role.WEIGHT), bias
        if bias is None and not module.keys() & {Role.MAGNITUDE, Role.B_BIAS}:
            return None, None
        outputs, gain, shift = self._widths(path)[1], None, None
        if magnitude := module.get(Role.MAGNITUDE):
            gain = magnitude.shaped(outputs).float() / self._norms(path, factors[path])
        if path in self.spec.biased and (bias is not None or gain is not None):
            # The kernels have added the base's bias by the time that the gain applies.
            own = self._base_tensor(path, Role.BIAS).float()
            shift = (own if bias is None else bias.float()) - (own if gain is None else gain * own)
        if b_bias := module.get(Role.B_BIAS):
            shift = factors[path].scale * b_bias.shaped(outputs).float() + (0 if shift is None else shift)
        return None if gain is None else gain - 1, shift

    def _weight_blocks(self, path: str, checkpoint: Checkpoint) -> Iterator[Tensor]:
        """What the module's LoRA is added to, as `[outputs, inputs]`, BLOCK_ROWS at a time."""
        if path not in self.vocabulary_layers:
            for start in range(0, self.spec.shapes[path][0], READ_ROWS):
                yield from checkpoint.weight(path, slice(start, start + READ_ROWS)).split(BLOCK_ROWS)
            return
        saved = self._saved(path, Role.WEIGHT)
        table = saved.tensor if saved else checkpoint.weight(path, slice(self.vocab))
        if len(table) < self.vocab:
            raise UserError(
                f"use_dora on {path!r} needs that module's resized weight, which was not saved; {OTHER_BASE}"
            )
        yield from (table.T if path == self.spec.names.embedding else table).split(BLOCK_ROWS)

    def _norms(self, path: str, pair: Factors) -> Tensor:
        """Of each output's row of `weight + scale * b @ a`."""
        if not self._checkpoint:
            return torch.ones(len(pair.b))
        a = pair.a.float()
        blocks = zip(self._weight_blocks(path, self._checkpoint), pair.b.split(BLOCK_ROWS), strict=True)
        return torch.cat([torch.addmm(w.float(), b.float(), a, alpha=pair.scale).norm(dim=1) for w, b in blocks])

    def replaced_linears(self) -> dict[str, Factors]:
        """The difference from the base's weight is an update of full rank."""
        found = {}
        for path in self.modules.keys() & self.spec.linears.keys():
            if (weight := self._replacement(path, Role.WEIGHT)) is None:
                continue
            if Role.A in self.modules[path]:
                raise UserError(
                    f"tensor {self.modules[path][Role.WEIGHT].name!r:.200} differs from the base's weight under its "
                    f"LoRA; {OTHER_BASE}"
                )
            change = weight.float() - self._base_tensor(path, Role.WEIGHT).float()
            identity = torch.eye(min(change.shape))
            found[path] = Factors(change, identity) if len(change) <= change.shape[1] else Factors(identity, change)
        return found


def _overlaid(under: Rows | None, over: Rows) -> Rows:
    if under is None:
        return over
    kept = ~torch.isin(under.ids, over.ids)
    ids, order = torch.cat([under.ids[kept], over.ids]).sort()
    return Rows(ids, torch.cat([under.values[kept], over.values])[order])
