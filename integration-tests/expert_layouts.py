"""Rewrites PEFT's LoRA on fused experts as other trainers save it.

PEFT saves an A of `[experts * rank, inputs]` and a B of `[outputs, rank * experts]`. With both parameters adapted,
`experts.base_layer` is for `gate_up_proj`, and `experts` is for `down_proj`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

Tensors = dict[str, Tensor]
GATE_UP, DOWN = "experts.base_layer", "experts"
PROJECTIONS, NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def pair(module: str, a: Tensor, b: Tensor) -> Tensors:
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def without_experts(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if ".experts." not in name}


@dataclass(frozen=True)
class Layouts:
    count: int  # of experts
    interleaved: bool = False  # gate's and up's outputs alternate, as in gpt-oss

    def factors(self, tensors: Tensors, module: str) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each layer's prefix, and views of A as `[experts, rank, inputs]` and B as `[experts, outputs, rank]`."""
        for name in [it for it in tensors if it.endswith(f".{module}.lora_A.weight")]:
            b = tensors[name.replace("lora_A", "lora_B")].unflatten(1, (-1, self.count)).permute(2, 0, 1)
            yield name.removesuffix(f"{module}.lora_A.weight"), tensors[name].unflatten(0, (self.count, -1)), b

    def gate_and_up(self, b: Tensor) -> tuple[Tensor, ...]:
        return (b[:, 0::2], b[:, 1::2]) if self.interleaved else b.chunk(2, dim=1)

    def separate(self, tensors: Tensors) -> Tensors:
        """Leaves gate the first half of the rank and up the second, so that each has its own A."""
        for _, _, b in self.factors(tensors, GATE_UP):
            gate, up = self.gate_and_up(b)
            gate.chunk(2, dim=2)[1].zero_()
            up.chunk(2, dim=2)[0].zero_()
        return tensors

    def three_pairs(self, tensors: Tensors) -> Iterator[tuple[str, int, Tensor, Tensor]]:
        """The factors of gate (0), up (1) and down (2) in an adapter that `separate` has made."""
        for prefix, a, b in self.factors(tensors, GATE_UP):
            for part, rows in enumerate(self.gate_and_up(b)):
                yield prefix, part, a.chunk(2, dim=1)[part], rows.chunk(2, dim=2)[part]
        for prefix, a, b in self.factors(tensors, DOWN):
            yield prefix, 2, a, b

    def share_outer(self, tensors: Tensors) -> Tensors:
        """Gives all experts the same factor on the hidden side."""
        for _, a, _ in self.factors(tensors, GATE_UP):
            a[1:] = a[0]
        for _, _, b in self.factors(tensors, DOWN):
            b[1:] = b[0]
        return tensors

    def thin_out(self, tensors: Tensors) -> Tensors:
        """Every third expert loses its update, and expert 1 keeps a rank of 2."""
        for _, _, _, b in self.three_pairs(tensors):
            b[::3] = b[1, :, 2:] = 0
        return tensors

    def by_expert(self, tensors: Tensors, names: tuple[str, ...] = PROJECTIONS) -> Tensors:
        """As with transformers 4: a pair for each expert's gate, up and down. Ranks that add nothing are left out."""
        found = without_experts(tensors)
        for prefix, part, a, b in self.three_pairs(tensors):
            for expert in range(self.count):
                if (used := b[expert].any(0)).any():
                    found |= pair(f"{prefix}experts.{expert}.{names[part]}", a[expert, used], b[expert][:, used])
        return found

    def tinker(self, tensors: Tensors) -> Tensors:
        """3-D tensors, with the shared factor saved once."""
        kept = {name: tensor for name, tensor in without_experts(tensors).items() if ".lora_" in name}
        found = {name.replace(".lm_head.", ".model.unembed_tokens."): tensor for name, tensor in kept.items()}
        for prefix, part, a, b in self.three_pairs(tensors):
            found |= pair(f"{prefix}experts.{NUMBERED[part]}", *((a, b[:1]) if part == 2 else (a[:1], b)))
        return found

    def whole_pairs(self, tensors: Tensors) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each fused parameter's path, and its factors."""
        for module, parameter in ((GATE_UP, "gate_up_proj"), (DOWN, "down_proj")):
            for prefix, a, b in self.factors(tensors, module):
                yield f"{prefix}experts.{parameter}", a, b

    def listed(self, tensors: Tensors) -> Tensors:
        """Unsloth's gpt-oss in 4 bits has a list of linears for each fused parameter, and a linear in its router."""
        found = {name.replace(".router.", ".router.linear."): it for name, it in without_experts(tensors).items()}
        for path, a, b in self.whole_pairs(tensors):
            for expert in range(self.count):
                found |= pair(f"{path}s.{expert}", a[expert], b[expert])
        return found

    def megatron(self, tensors: Tensors) -> Tensors:
        """Megatron-Bridge's 3-D tensors, under the fused parameters' names. A shared factor is saved once."""
        found = without_experts(tensors)
        for path, *factors in self.whole_pairs(tensors):
            found |= pair(path, *(it[:1] if (it == it[0]).all() else it for it in factors))
        return found

    def swapped(self, tensors: Tensors) -> Tensors:
        """PEFT 0.18 takes every 3-D weight to have its inputs first, so A and B change places."""
        found = dict(tensors)
        for module in (GATE_UP, DOWN):
            for prefix, a, b in self.factors(tensors, module):
                found |= pair(prefix + module, b.mT.flatten(0, 1), a.permute(2, 1, 0).flatten(1))
        return found

    def grouped(self, tensors: Tensors) -> Tensors:
        """Unsloth's B, in which an expert's columns lie together. Only the config can tell it from PEFT's."""
        found = dict(tensors)
        for module in (GATE_UP, DOWN):
            for prefix, _, b in self.factors(tensors, module):
                found[f"{prefix}{module}.lora_B.weight"] = b.transpose(0, 1).flatten(1)
        return found

    def unsloth_marker(self, layout: str) -> dict[str, object]:
        entry = {"lora_B_layout": layout, "num_experts": self.count}
        detail = {"lora_A_layout": "grouped_by_expert", "lora_B_layout": layout}
        parameters = {"parameters": {"gate_up_proj": entry, "down_proj": entry}}
        return {"lora_B_layout": layout, "unsloth_fused_expert_lora": detail | parameters}
