import random
import zlib

import pytest
import torch

from lorax_server.adapters import packing
from lorax_server.adapters.adapter import Adapter, Factors, Rows
from lorax_server.adapters.packed_file import FORMAT, DamagedFileError, PackedAdapter
from lorax_server.adapters.packing import Layout
from lorax_server.errors import UserError
from lorax_server.model.config import read_spec
from lorax_server.model.layers import Projection
from lorax_server.model.sharding import Sharding
from lorax_server.shard.residents import resident_in

from ..kernels.specs import llama_spec, with_mixers
from ..packed_files import write_packed_file as write_packed_adapter
from .support import base_files, read_factors, write_files

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def write_packed_file(path, spec, factors, dtype, **extras):
    by_path = {
        spec.path(layer, spec.layers[0].projections[index].name): pair for (layer, index), pair in factors.items()
    }
    write_packed_adapter(path, spec, Adapter(by_path, spec.vocab, **extras), dtype)


def random_factors(spec, dtype=torch.float32):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    modules = [(layer, index) for layer in range(len(spec.layers)) for index in range(len(spec.layers[0].projections))]
    return {
        module: Factors(
            torch.randn(rank, spec.layers[0].projections[module[1]].inputs, generator=generator).to(dtype),
            torch.randn(spec.layers[0].projections[module[1]].outputs, rank, generator=generator).to(dtype),
            rng.uniform(0.1, 3),
        )
        for module, rank in zip(rng.sample(modules, 7), (1, 3, 16, 17, 32, 40, 130), strict=True)
    }


@pytest.fixture
def path(spec, tmp_path):
    write_packed_file(tmp_path / "packed", spec, random_factors(spec), torch.float32)
    return tmp_path / "packed"


@pytest.mark.parametrize("saved", DTYPES)
@pytest.mark.parametrize("served", DTYPES)
def test_pages_hold_zero_padded_factors_with_the_scale_rounded_into_b_once(spec, tmp_path, saved, served):
    factors = random_factors(spec, saved)
    write_packed_file(tmp_path / "packed", spec, factors, served)

    found = read_factors(tmp_path / "packed", spec, served)
    assert found.keys() == factors.keys()
    for module, (a, b) in found.items():
        pair = factors[module]
        expected_a, expected_b = torch.zeros_like(a), torch.zeros_like(b)
        expected_a[: pair.rank, : pair.a.shape[1]] = pair.a
        expected_b[: pair.b.shape[0], : pair.rank] = pair.b.float() * pair.scale
        assert torch.equal(a, expected_a)
        assert torch.equal(b, expected_b)


@pytest.mark.parametrize(("rank", "stored"), [(3, 4), (4, 4), (8, 8), (12, 16), (16, 16), (20, 20), (24, 24), (40, 40)])
def test_modules_share_the_strips_that_they_would_leave_half_empty(tmp_path, rank, stored):
    spec = read_spec(write_files(tmp_path / "base", base_files(num_hidden_layers=4)))
    projections = spec.layers[0].projections
    factors = {
        (layer, index): Factors(torch.randn(rank, it.inputs), torch.randn(it.outputs, rank), 1 + layer)
        for layer in range(4)
        for index, it in enumerate(projections)
    }
    write_packed_file(tmp_path / "packed", spec, factors, torch.float32)
    features = 4 * sum(-(-width // 64) * 64 for it in projections for width in (it.inputs, it.outputs))
    with PackedAdapter(tmp_path / "packed") as packed:
        assert (packed.directory.rank, packed.data_bytes) == (rank, stored * features * 4)
        assert packed.pages == -(-packed.data_bytes // packed.page_bytes)
    found = read_factors(tmp_path / "packed", spec)
    for module, pair in factors.items():
        a, b = found[module]
        assert torch.equal(a[:rank, : pair.a.shape[1]], pair.a)
        assert torch.equal(b[: len(pair.b), :rank], pair.b * pair.scale)


@pytest.mark.parametrize("offset", [0, 8, 12, 15, 16, 19, 20, 24, 200, 5000, -1])
def test_one_wrong_bit_in_header_or_pages_is_caught_and_the_file_removed(spec, path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    with pytest.raises(DamagedFileError):
        read_factors(path, spec)
    assert not path.exists()


@pytest.mark.parametrize("length", [0, 10, 100, -1])
def test_a_truncated_packed_adapter_is_removed_and_then_reported_missing(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(DamagedFileError):
        PackedAdapter(path)
    with pytest.raises(DamagedFileError, match="missing"):
        PackedAdapter(path)


def test_finding_damage_spares_a_packed_adapter_that_was_rebuilt_meanwhile(spec, path):
    with PackedAdapter(path) as packed:
        path.write_bytes(b"")
        write_packed_file(path, spec, random_factors(spec), torch.float32)
        with pytest.raises(DamagedFileError, match="truncated"):
            packed.read_page(0, memoryview(bytearray(packed.page_bytes)))
    assert len(read_factors(path, spec)) == 7


@pytest.mark.parametrize("transposed", [False, True])
def test_factors_that_need_no_padding_are_read_through_their_own_strides(spec, tmp_path, transposed):
    wide = with_mixers(spec, {"out": Projection("self_attn.o_proj", 128, 192)})
    a, b = torch.randn(33, 256)[1:, ::2], torch.randn(32, 193).T[1:] if transposed else torch.randn(193, 32)[1:]
    write_packed_file(tmp_path / "packed", wide, {(1, 3): Factors(a, b, 0.3)}, torch.float32)
    assert all(map(torch.equal, read_factors(tmp_path / "packed", wide)[1, 3], (a, b * 0.3)))


def test_the_slices_of_a_fused_module_share_their_a_and_a_tied_head_shares_its_rows(spec):
    fused = with_mixers(spec, dict.fromkeys(("query", "key", "value"), Projection("qkv", 128, 64)))
    factors = {"model.layers.0.qkv": Factors(torch.ones(16, 128), torch.ones(192, 16))}
    assert Layout(fused, Adapter(factors, 8)).elements == 16 * (128 + 192)
    rows = dict.fromkeys(["model.embed_tokens", "lm_head"], Rows(torch.arange(8), torch.ones(8, 96)))
    assert Layout(spec, Adapter({}, 8, rows=rows)).elements == 8 * 128 + 2 * 64


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("targets", [("embed_tokens",), ("lm_head",), ("k",), ("embed_tokens", "lm_head", "down")])
def test_an_adapter_of_a_real_size_takes_little_more_than_its_tensors_whatever_it_targets(targets, dora):
    spec = llama_spec(hidden=4096, mlp=14336, heads=32, kv_heads=8, head_size=128, layers=32, vocab=128256)
    shapes = {path: shape for path, shape in spec.shapes.items() if path.rpartition(".")[2] in targets}
    if spec.names.embedding in shapes:
        shapes[spec.names.embedding] = spec.hidden, spec.vocab
    factors = {path: Factors(torch.ones(16, ins), torch.ones(outs, 16)) for path, (outs, ins) in shapes.items()}
    gains = {path: (torch.ones(outs), None) for path, (outs, _) in shapes.items() if dora}
    saved = sum(16 * (outs + ins) + dora * outs for outs, ins in shapes.values())
    assert 0 < saved <= Layout(spec, Adapter(factors, spec.vocab, gains)).elements <= 1.01 * saved


@pytest.mark.parametrize("shards", [1, 2])
def test_extras_are_refused_just_when_a_step_could_not_list_their_pages(spec, monkeypatch, shards):
    rows = Rows(torch.arange(900), torch.ones(900, 96))
    adapter = Adapter({}, 900, rows={"model.embed_tokens": rows})
    packed = Layout(spec, adapter, shards).pack(torch.float32)
    pages = range(-(-len(packed.elements) // packed.page_elements) // shards)
    listed = len(resident_in(pages, packed.directory, Sharding(spec, 0, shards).spec).extras)
    assert len(pages) > 1

    monkeypatch.setattr(packing, "MAX_EXTRAS_INTS", listed)
    Layout(spec, adapter, shards)
    monkeypatch.setattr(packing, "MAX_EXTRAS_INTS", listed - 1)
    with pytest.raises(UserError, match="too many of this model's pages; merge it into its base"):
        Layout(spec, adapter, shards)


def test_text_files_lie_where_the_header_says(spec, path):
    text = {"a": b"first", "b": b"second"}
    write_packed_file(path, spec, random_factors(spec), torch.float32, text=text)
    with PackedAdapter(path) as packed:
        found = {it.name: (path.read_bytes()[it.offset :][: it.length], it.checksum) for it in packed.text_files}
    assert found == {name: (content, zlib.crc32(content)) for name, content in text.items()}


def test_the_bytes_of_a_packed_adapter_change_only_with_its_format_number(spec, tmp_path):
    values = torch.arange(20 * 296, dtype=torch.float32)
    factors = Factors(values[: 20 * 96].view(20, 96), values[20 * 96 :].view(200, 20), 2)
    extras = {
        "vectors": {"model.norm": (values[:96], None)},
        "rows": {"lm_head": Rows(torch.tensor([2, 5]), values[:192].view(2, 96))},
        "text": {"chat_template.jinja": b"{{ messages }}"},
    }
    write_packed_file(tmp_path / "packed", spec, {(1, 4): factors}, torch.float32, **extras)
    assert (FORMAT, zlib.crc32((tmp_path / "packed").read_bytes())) == (9, 1354306131)
