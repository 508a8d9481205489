"""Merged packed adapters against the formulas, written out here one element at a time."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from grpc import StatusCode
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from lorax_server.loader import merging, resolver
from lorax_server.pb import loader_pb2 as pb

from .support import WEIGHTS, Q, adapter_files, base_files, lora, read_factors, refusal, write_adapter, write_files

UP = "base_model.model.model.layers.1.mlp.up_proj"
OUTPUTS = {Q: 96, UP: 200}
TOKEN = "hf_the_callers_secret"


class Merger:
    def __init__(self, loader, spec):
        self.loader, self.spec = loader, spec

    def resolve(self, parts, weights=None, strategy="linear", density=1.0, sign="total"):
        parts = [part if isinstance(part, dict) else {"id": str(part), "source": "local"} for part in parts]
        weights = weights or [1.0] * len(parts)
        merge = pb.Merge(parts=parts, weights=weights, strategy=strategy, density=density, majority_sign_method=sign)
        return self.loader.resolve("merge", merge=merge)

    def factors(self, *arguments, **fields):
        """A and scaled B, without their padding, by module."""
        answer = self.resolve(*arguments, **fields)
        found = {(Q, UP)[layer]: pair for (layer, _), pair in read_factors(answer.packed_path, self.spec).items()}
        return {name: (a[: answer.rank, :96], b[: OUTPUTS[name], : answer.rank]) for name, (a, b) in found.items()}


@pytest.fixture
def merger(start_loader, spec):
    return Merger(start_loader(adapter_roots=["s3://models"]), spec)


@pytest.fixture
def pair(work):
    return [write_adapter(work / str(seed), lora(seed=seed)) for seed in range(2)]


def tensors_of(modules, seed, rank=4, dtype=torch.float32):
    parts = [lora(module, rank, outputs=OUTPUTS[module], seed=10 * seed + n) for n, module in enumerate(modules)]
    return {name: tensor.to(dtype) for part in parts for name, tensor in part.items()}


def sign_of(value):
    return (value > 0) - (value < 0)


def keep_largest(values, density):
    kept = set(sorted(range(len(values)), key=lambda at: -abs(values[at]))[: math.floor(density * len(values))])
    return [value if at in kept else 0.0 for at, value in enumerate(values)]


def formula(pruned, weights, strategy, sign):
    merged = []
    for column in zip(*pruned, strict=True):
        terms = list(zip(weights, column, strict=True))
        if strategy in ("linear", "dare_linear"):
            merged.append(sum(weight * value for weight, value in terms))
            continue
        elected = 1 if sum(column if sign == "total" else map(sign_of, column)) >= 0 else -1
        agreeing = [weight * value for weight, value in terms if sign_of(value) == elected]
        merged.append(sum(agreeing) / max(1, len(agreeing)))
    return merged


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=["float32", "many equal values"])
@pytest.mark.parametrize(
    ("strategy", "density", "sign"),
    [
        ("linear", 1, "total"),
        ("ties", 0.37, "total"),
        ("ties", 0.6, "frequency"),
        ("ties", 1, "frequency"),
        ("ties", 0.002, "total"),
        ("dare_linear", 1, "total"),
        ("dare_ties", 1, "total"),
    ],
)
def test_a_and_b_follow_the_formula_with_the_first_scale(merger, work, strategy, density, sign, dtype):
    targets, weights = [[Q], [Q, UP], [Q, UP], [Q]], [0.7, -1.3, 2.0, 0.0]
    adapters = [tensors_of(modules, seed, dtype=dtype) for seed, modules in enumerate(targets)]
    # The first does not target UP, but its config has a scale for it.
    configs = [{"lora_alpha": 6, "use_rslora": True, "alpha_pattern": {"up_proj": 1}}, {"lora_alpha": 40}, {}, {}]
    scales = {Q: 6 / 2, UP: 1 / 2}
    folders = [write_adapter(work / str(n), tensors, **configs[n]) for n, tensors in enumerate(adapters)]

    merged = merger.factors(folders, weights, strategy, density, sign)
    assert merged.keys() == scales.keys()
    for module, served in merged.items():
        for factor, tensor, scale in zip("AB", served, (1, scales[module]), strict=True):
            name = f"{module}.lora_{factor}.weight"
            chosen = [n for n, tensors in enumerate(adapters) if name in tensors]
            values = [adapters[n][name].float().flatten().tolist() for n in chosen]
            pruned = [keep_largest(row, density) for row in values]
            expected = formula(pruned, [weights[n] for n in chosen], strategy, sign)
            assert tensor.flatten().tolist() == pytest.approx([scale * value for value in expected], abs=1e-5)


@pytest.mark.parametrize(
    ("strategy", "sign"), [("dare_linear", "total"), ("dare_ties", "total"), ("dare_ties", "frequency")]
)
def test_dare_drops_at_random_and_does_not_rescale(merger, work, strategy, sign):
    adapters, weights, density = [tensors_of([Q, UP], seed, 16) for seed in range(3)], [0.7, -1.3, 2.0], 0.3
    folders = [write_adapter(work / str(n), tensors, r=16, lora_alpha=16) for n, tensors in enumerate(adapters)]
    # With the other weights at 0, what is left of a part shows its mask.
    alone = [merger.factors(folders, row, "dare_linear", density) for row in torch.eye(3).tolist()]
    merged, masks = merger.factors(folders, weights, strategy, density, sign), []
    for module in (Q, UP):
        for index, factor in enumerate("AB"):
            own = [part[module][index].flatten() != 0 for part in alone]
            originals = [tensors[f"{module}.lora_{factor}.weight"].flatten() for tensors in adapters]
            pruned = [(tensor * mask).tolist() for tensor, mask in zip(originals, own, strict=True)]
            expected = formula(pruned, weights, strategy, sign)
            assert merged[module][index].flatten().tolist() == pytest.approx(expected, abs=1e-5)
            masks += [mask[:1536].float() for mask in own]
    together = torch.stack(masks) @ torch.stack(masks).T / 1536
    independent = torch.full((12, 12), density**2).fill_diagonal_(density)
    torch.testing.assert_close(together, independent, atol=0.04, rtol=0)


def test_dare_gives_the_same_packed_adapter_on_another_server_and_under_other_names(
    merger, start_loader, spec, pair, tmp_path
):
    copies = [write_adapter(pair[0].parent / f"copy-{seed}", lora(seed=seed)) for seed in range(2)]
    other = Merger(start_loader(cache_dir=str(tmp_path / "other")), spec)
    here, there = merger.resolve(pair, None, "dare_ties", 0.5), other.resolve(copies, None, "dare_ties", 0.5)
    assert (here.version, here.packed_path != there.packed_path) == (there.version, True)
    torch.testing.assert_close(
        read_factors(here.packed_path, spec), read_factors(there.packed_path, spec), atol=0, rtol=0
    )


@pytest.mark.parametrize("count", [1, 3])
def test_cat_is_the_weighted_sum_of_the_updates(merger, work, count):
    shapes, weights = [([Q], 3, 6), ([Q, UP], 20, 5), ([UP], 1, 1)][:count], [0.7, -1.3, 2.0][:count]
    folders, expected = [], {}
    for seed, ((modules, rank, alpha), weight) in enumerate(zip(shapes, weights, strict=True)):
        tensors = tensors_of(modules, seed, rank)
        folders.append(write_adapter(work / str(seed), tensors, r=rank, lora_alpha=alpha))
        for module in modules:
            update = alpha / rank * tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]
            expected[module] = expected.get(module, 0) + weight * update
    served = {module: b @ a for module, (a, b) in merger.factors(folders, weights, "cat").items()}
    torch.testing.assert_close(served, expected, atol=1e-4, rtol=0)


def test_the_version_follows_every_field_and_every_part(merger, pair):
    recipes = [(pair,), (pair[::-1],), (pair, [1, 2]), (pair, None, "cat"), (pair, None, "ties", 0.5)]
    recipes += [(pair, None, "ties", 0.6), (pair, None, "ties", 0.5, "frequency"), (pair, None, "dare_ties", 0.5)]
    versions = {merger.resolve(*recipe).version for recipe in recipes}
    write_adapter(pair[1], lora(seed=9))
    assert len(versions | {merger.resolve(pair).version}) == len(recipes) + 1


def test_one_build_serves_all_callers_and_is_as_fresh_as_each_part(merger, hub, buckets, pair, monkeypatch, settled):
    builds, build = [], merging._build
    monkeypatch.setattr(merging, "_build", lambda *arguments: builds.append(None) or build(*arguments))
    hub.push("org/a", adapter_files(5))
    buckets.put("models/a", adapter_files(6))
    in_bucket = {"id": "s3://models/a", "source": "s3"}
    parts = [*pair, {"id": "org/a", "source": "hub"}, in_bucket, in_bucket]
    with ThreadPoolExecutor(4) as pool:
        answer, *others = pool.map(lambda _: merger.resolve(parts), range(4))
    assert (others, len(builds), len(hub.downloads), len(buckets.downloads)) == ([answer] * 3, 1, 2, 2)
    assert len(list(merger.loader.cache_dir.rglob(WEIGHTS))) == 1, "only the public part's download is kept"
    assert list(answer.stamps) == [stamp for folder in pair for stamp in merger.loader.resolve(folder).stamps]
    assert answer.reuse_seconds == 60
    assert not merger.resolve(pair).HasField("reuse_seconds")
    buckets.put("models/a", adapter_files(7))
    assert merger.resolve(parts).version != answer.version


def test_access_to_every_part_is_checked_even_once_the_merge_is_cached(
    merger, hub, pair, tmp_path, monkeypatch, caplog
):
    hub.push("org/a", adapter_files(5), token=TOKEN)
    private = {"id": "org/a", "source": "hub"}
    outside = {"id": str(write_adapter(tmp_path / "outside")), "source": "local"}
    merger.resolve([pair[0], private | {"token": TOKEN}, outside | {"trusted": True}])
    message = refusal(merger.resolve, [pair[0], private, outside | {"trusted": True}], code=StatusCode.NOT_FOUND)
    assert message.startswith("its part 'org/a': ")
    refusal(merger.resolve, [pair[0], private | {"token": TOKEN}, outside], code=StatusCode.PERMISSION_DENIED)

    monkeypatch.setattr(resolver, "resolve_merge", lambda *_: {}[f"Bearer {TOKEN}"])
    refusal(merger.resolve, [pair[0], private | {"token": TOKEN}], code=StatusCode.INTERNAL)
    assert ("Bearer [token]" in caplog.text, TOKEN in caplog.text) == (True, False)


NORM, EMBEDDING = "base_model.model.model.norm.weight", "base_model.model.model.embed_tokens"


@pytest.mark.parametrize("strategy", ["linear", "cat"])
@pytest.mark.parametrize(
    ("words", "config", "extra"),
    [
        ("use_dora", {"use_dora": True}, {f"{Q}.lora_magnitude_vector": torch.ones(96)}),
        ("lora_bias", {"lora_bias": True}, {f"{Q}.lora_B.bias": torch.ones(96)}),
        ("modules_to_save", {}, {NORM: torch.full([96], 3.0)}),
        ("resized vocabulary", {}, {f"{EMBEDDING}.weight": torch.ones(9, 96)}),
        (
            "trainable_token_indices",
            {"trainable_token_indices": [1]},
            {f"{EMBEDDING}.token_adapter.trainable_tokens_delta": torch.ones(1, 96)},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_merge_cannot_express_is_refused_by_name(merger, pair, work, strategy, words, config, extra):
    special = write_adapter(work / "special", lora() | extra, **config)
    merger.loader.resolve(special)
    message = refusal(merger.resolve, [pair[0], special], None, strategy)
    assert all(part in message for part in ("special", words, "a merge cannot express"))


def test_unequal_ranks_nan_and_overflow_are_refused(merger, pair, work):
    wide = write_adapter(work / "wide", tensors_of([UP], 0, rank=8), r=8)
    assert "has rank 8; merge adapters of equal rank" in refusal(merger.resolve, [pair[0], wide])
    patterned = write_adapter(work / "patterned", lora(rank=8), rank_pattern={"q_proj": 8})
    assert "rank 4 in model.layers.0.self_attn.q_proj" in refusal(
        merger.resolve, [pair[0], patterned], None, "ties", 0.5
    )
    tensors = lora()
    tensors[f"{Q}.lora_A.weight"][0, 0] = torch.nan
    assert "NaN" in refusal(merger.resolve, [pair[0], write_adapter(work / "nan", tensors)], None, "ties", 0.5)
    assert "smaller `weights`" in refusal(merger.resolve, pair, [1e300, 1])
    (pair[1] / WEIGHTS).write_bytes(b"")
    assert f"its part '{pair[1]}': {WEIGHTS} is empty" in refusal(merger.resolve, pair)


def test_parts_too_large_for_memory_together_are_refused(start_loader, spec, pair, monkeypatch):
    monkeypatch.setattr(resolver, "process_memory_bytes", lambda: 4 * 30_000)
    merger = Merger(start_loader(), spec)
    merger.resolve(pair)
    assert "the merge takes" in refusal(merger.resolve, pair * 4)


def test_tokenizers_are_compared_by_their_tokens(start_loader, spec, pair, work, tmp_path):
    def tokenizer(words=("?", "In", "in", "def", "a", "b", "c", "d")):
        made = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
        made.pre_tokenizer = pre_tokenizers.Whitespace()
        return made

    def beside(name, made, **files):
        files = {"tokenizer.json": made.to_str(pretty=True).encode(), **files}
        return write_files(write_adapter(work / name), files)

    base = write_files(tmp_path / "base", base_files() | {"tokenizer.json": tokenizer().to_str().encode()})
    merger = Merger(start_loader(model_path=str(base)), spec)
    padded, lowered = tokenizer(), tokenizer()
    padded.add_special_tokens(["<pad>"])
    padded.enable_padding(length=99)
    config = {"tokenizer_config.json": json.dumps({"pad_token": "<pad>"}).encode()}
    copy = beside("copy", padded, **config)
    assert not merger.resolve([pair[0], copy]).text_files
    assert {file.name for file in merger.resolve([copy, pair[0]]).text_files} == {"tokenizer.json", *config}

    lowered.normalizer = normalizers.Lowercase()
    assert "`normalizer`" in refusal(merger.resolve, [pair[0], beside("lowered", lowered)], None, "cat")
    renamed = write_files(write_adapter(work / "renamed"), {"added_tokens.json": b'{"<tool>": 7}'})
    for other in (beside("words", tokenizer(("?", "In", "in", "def"))), renamed):
        assert "different tokenizers" in refusal(merger.resolve, [pair[0], other], None, "cat")
        merger.resolve([other, other])
