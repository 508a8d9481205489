"""Rounds a weight to the nearest code, and saves it as each quantising tool does.

`heavy/test_quantised_layouts.py` checks these writers, to the bit, against the tools' own.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lorax_server.layout.packed_weight import NF4_VALUES


@dataclass(frozen=True)
class Rounded:
    """`codes` are `[outputs, inputs]`, and `scales` and `zeros` are `[outputs, groups]`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    group_of: Tensor
    bits: int
    values: Tensor | None = None  # that the codes choose from
    nested: dict | None = None  # the tensors that the scales were made from

    @property
    def weight(self):
        if self.values is not None:
            return self.values[self.codes.long()] * self.scales[:, self.group_of]
        return (self.codes.float() - self.zeros[:, self.group_of]) * self.scales[:, self.group_of]


def to_integers(weight, bits=4, group=32, symmetric=False, act_order=False):
    """Linears of the same width get the same order, as those that read the same input do."""
    inputs, top = weight.shape[1], 2**bits - 1
    order = (
        torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs)) if act_order else torch.arange(inputs)
    )
    group_of = order // (group or inputs)
    ranges = [weight[:, group_of == index].aminmax(dim=1) for index in range(int(group_of.max()) + 1)]
    low, high = (torch.stack(ends, 1) for ends in zip(*ranges, strict=True))
    if symmetric:
        low, high = -torch.maximum(-low, high), torch.maximum(-low, high)
    scales = ((high - low) / top).bfloat16().half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top)
    codes = ((weight / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, top)
    return Rounded(codes.int(), scales, zeros.int(), group_of, bits)


def to_floats(weight, height=None, width=None):
    """One scale for each block of that size."""
    row_of, group_of = (torch.arange(n) // (size or n) for n, size in zip(weight.shape, (height, width), strict=True))
    scales = (torch.rand(int(row_of[-1]) + 1, int(group_of[-1]) + 1) + 1) * weight.abs().max() / 448
    scales = scales.bfloat16().float()[row_of]
    codes = (weight / scales[:, group_of]).to(torch.float8_e4m3fn)
    return Rounded(codes, scales, torch.zeros_like(scales), group_of, 8)


def to_nf4(weight, nested=False):
    """For inputs that fill whole blocks. Nested scales get a table of even steps, which the format allows."""
    values, scales, inner = torch.tensor(NF4_VALUES), weight.view(-1, 64).abs().amax(1), None
    if nested:
        offset, table = float(scales.mean()), torch.linspace(-1, 1, 256)
        ranges = torch.stack([it.abs().max() for it in (scales - offset).split(256)])
        each = ranges.repeat_interleave(256)[: len(scales)]
        steps = (((scales - offset) / each + 1) * 127.5).round().long()
        scales = table[steps] * each + offset
        inner = {"absmax": steps.byte(), "nested_absmax": ranges, "nested_quant_map": table, "offset": offset}
    codes = ((weight.view(-1, 64) / scales[:, None])[..., None] - values).abs().argmin(-1).view_as(weight).byte()
    scales = scales.view(len(weight), -1)
    return Rounded(codes, scales, torch.zeros_like(scales), torch.arange(weight.shape[1]) // 64, 4, values, inner)


def to_mxfp4(weight):
    """4-bit floats, with a power of two for each 32 inputs. Returns the rounded weight, its blocks and its scales."""
    sizes, groups = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), weight.unflatten(-1, (-1, 32))
    power = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    nearest = ((groups.abs() / 2**power)[..., None] - sizes).abs().argmin(-1)
    codes = (nearest + 8 * (groups < 0)).byte()
    rounded = sizes[nearest].copysign(groups) * 2**power
    return rounded.flatten(-2), codes[..., 0::2] | codes[..., 1::2] << 4, (power[..., 0] + 127).byte()


def words(codes, bits, order=None):
    """Packs the last axis into int32, lowest bits first."""
    count = 32 // bits
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (codes[..., order or list(range(count))] << bits * torch.arange(count)).sum(-1).int()


def awq(it):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(it.codes.T, 4, order), "qzeros": words(it.zeros.T, 4, order), "scales": it.scales.T.half()}


def gptq(it, version=1):
    zeros = words(it.zeros.T - (version == 1) * 1, it.bits)
    codes = words(it.codes, it.bits).T
    return {"qweight": codes, "qzeros": zeros, "scales": it.scales.T.half(), "g_idx": it.group_of.int()}


def pack_quantized(it):
    tensors = {"weight_packed": words(it.codes, it.bits), "weight_scale": it.scales}
    if (it.zeros != 2 ** (it.bits - 1)).any():
        tensors["weight_zero_point"] = words(it.zeros.T, it.bits).T
    if (it.group_of.diff() < 0).any():
        tensors["weight_g_idx"] = it.group_of.int()
    return tensors | {"weight_shape": torch.tensor(it.codes.shape)}


def bitsandbytes(it):
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": list(it.codes.shape)}
    parts = {"absmax": it.scales.flatten(), "quant_map": it.values} | (it.nested or {})
    if it.nested:
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": parts.pop("offset")}
    parts["quant_state.bitsandbytes__nf4"] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    high, low = it.codes.view(-1, 2, 1).unbind(1)
    return {"weight": high << 4 | low} | {f"weight.{name}": tensor for name, tensor in parts.items()}


@dataclass(frozen=True)
class Format:
    config: dict
    write: Callable[[Rounded], dict]
    options: dict = field(default_factory=dict)
    round: Callable[..., Rounded] = to_integers

    def tensors(self, weight):
        rounded = self.round(weight, **self.options)
        return rounded, {name: tensor.contiguous() for name, tensor in self.write(rounded).items()}


def gptq_format(bits, group, version=1, **options):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "desc_act": "act_order" in options}
    config |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    return Format(config, lambda it: gptq(it, version), {"bits": bits, "group": group, **options})


def compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


def pack_quantized_format(bits, group, **options):
    strategy = "group" if group else "channel"
    weights = {"num_bits": bits, "group_size": group, "strategy": strategy, "symmetric": "symmetric" in options}
    config = compressed("pack-quantized", type="int", **weights)
    return Format(config, pack_quantized, {"bits": bits, "group": group, **options})


NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FORMATS = {
    "nf4": Format(NF4, bitsandbytes, round=to_nf4),
    "nf4-nested": Format(NF4 | {"bnb_4bit_use_double_quant": True}, bitsandbytes, {"nested": True}, to_nf4),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}, awq),
    "gptq": gptq_format(4, 32, symmetric=True),
    "gptq-act-order": gptq_format(4, 32, act_order=True),
    "gptq-8-bit": gptq_format(8, 64),
    "gptq-v2-one-group": gptq_format(4, None, version=2),
    "w4a16": pack_quantized_format(4, 128, symmetric=True),
    "w4a16-zeros-act-order": pack_quantized_format(4, 32, act_order=True),
    "w8a16-channels": pack_quantized_format(8, None, symmetric=True),
    "fp8-tensor": Format(
        {"quant_method": "fp8", "activation_scheme": "static"},
        lambda it: {"weight": it.codes, "weight_scale": it.scales[0, 0], "input_scale": torch.tensor(0.1)},
        round=to_floats,
    ),
    "fp8-mistral": Format(
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        lambda it: {"weight": it.codes, "weight_scale_inv": it.scales[0, 0], "activation_scale": torch.tensor(0.1)},
        round=to_floats,
    ),
    "fp8-channels": Format(
        compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
        lambda it: {"weight": it.codes, "weight_scale": it.scales},
        {"height": 1},
        to_floats,
    ),
    "fp8-fbgemm": Format(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        lambda it: {"weight": it.codes, "weight_scale": it.scales, "input_scale_ub": torch.tensor([1200.0])},
        {"height": 1},
        to_floats,
    ),
    "fp8-modelopt": Format(
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        lambda it: {"weight": it.codes, "weight_scale": it.scales[0, 0], "input_scale": torch.tensor(0.1)},
        round=to_floats,
    ),
    "fp8-blocks": Format(
        {"quant_method": "fp8", "weight_block_size": [48, 96]},
        lambda it: {"weight": it.codes, "weight_scale_inv": it.scales[::48]},
        {"height": 48, "width": 96},
        to_floats,
    ),
}


def linear_weights(model):
    """The path of each linear as quantisers see it, the name under which it was saved, and its weight."""
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            yield path, f"{path}.weight", module.weight.data
        elif path.endswith(".experts"):
            for expert, (gate_up, down) in enumerate(zip(module.gate_up_proj.data, module.down_proj.data, strict=True)):
                for name, weight in zip(("gate_proj", "up_proj"), gate_up.chunk(2), strict=True):
                    yield f"{path}.{expert}.{name}", f"{path}.gate_up_proj", weight
                yield f"{path}.{expert}.down_proj", f"{path}.down_proj", down


def save_quantised(model, folder, choose):
    """Rewrites a saved model, and rounds `model` to match. `choose` gives a linear's format, or None, by its path."""
    tensors = load_file(folder / "model.safetensors")
    for path, saved_as, weight in linear_weights(model):
        if chosen := choose(path):
            rounded, written = chosen.tensors(weight)
            tensors.pop(saved_as, None)
            tensors |= {f"{path}.{name}": tensor for name, tensor in written.items()}
            weight.copy_(rounded.weight)
            described = chosen.config
    rewrite(folder, tensors, described)


def save_mxfp4(model, folder):
    """As gpt-oss is published. Its dense experts have their inputs first, and these have them last."""
    tensors = load_file(folder / "model.safetensors")
    for name, weight in model.named_parameters():
        if weight.ndim == 3:
            del tensors[name]
            rounded, tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = to_mxfp4(weight.data.mT.contiguous())
            weight.data.copy_(rounded.mT)
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite(folder, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": dense})


def rewrite(folder, tensors, described):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "quantised")
    (folder / "quantised").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": described}
    (folder / "config.json").write_text(json.dumps(config))
