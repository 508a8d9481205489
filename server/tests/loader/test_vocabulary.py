"""The two vocabulary layers end up as they were in training, whichever of their tables PEFT saves."""

import peft
import pytest
import torch
import transformers

from lorax_server.adapters.base import Base
from lorax_server.adapters.builder import adapter_in
from lorax_server.adapters.folder import Folder
from lorax_server.errors import UserError

from .support import BASE_CONFIG

EMBEDDING, HEAD = "embed_tokens", "lm_head"
VOCAB, HIDDEN = BASE_CONFIG["vocab_size"], BASE_CONFIG["hidden_size"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@torch.no_grad()
def train(home, tied, vocab, target_modules, save_tables=True, **options):
    """In float32 on a bfloat16 base, after giving a reserved token a new row. Returns the two layers' matrices."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**BASE_CONFIG | {"tie_word_embeddings": tied})
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(home / "base")
    model.float().resize_token_embeddings(vocab, mean_resizing=False)
    model.get_input_embeddings().weight[5] += 1
    trained = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=target_modules, **options)).eval()
    for weight in filter(lambda it: it.requires_grad, trained.parameters()):
        weight += 0.3 * torch.randn_like(weight)
    trained.save_pretrained(home / "adapter", save_embedding_layers=save_tables)
    return model.model.embed_tokens(torch.arange(vocab)), model.lm_head(torch.eye(HIDDEN)).T


def served(home):
    base, folder = Base(home / "base", home / "base"), Folder(home / "adapter")
    adapter, tables = adapter_in(folder, folder.read(), base), []
    for path in (base.spec.names.embedding, base.spec.names.head):
        table = torch.full((adapter.vocab, HIDDEN), torch.nan)
        table[:VOCAB] = base.checkpoint().weight(path)[: adapter.vocab]
        if rows := adapter.rows.get(path):
            table[rows.ids] = rows.values
        by_output = table if path == HEAD else table.T
        if pair := adapter.factors.get(path):
            by_output += pair.scale * pair.b @ pair.a
        if path in adapter.vectors:
            by_output *= 1 + adapter.vectors[path][0][:, None]
        tables.append(table)
    return tuple(tables)


@pytest.mark.parametrize("vocab", [VOCAB - 2, VOCAB, VOCAB + 2])
@pytest.mark.parametrize(
    ("tied", "targets", "options"),
    [
        (True, [EMBEDDING], {}),
        (True, [HEAD], {"use_dora": True}),
        (True, [EMBEDDING, HEAD], {"use_dora": True}),
        (True, [EMBEDDING], {"ensure_weight_tying": True}),
        (True, [EMBEDDING], {"modules_to_save": [HEAD]}),
        (True, [HEAD], {"modules_to_save": [EMBEDDING]}),
        (True, [EMBEDDING], {"trainable_token_indices": {HEAD: [4, 2]}}),
        (True, ["q_proj"], {"trainable_token_indices": [4, 2]}),
        (False, [EMBEDDING], {"modules_to_save": [HEAD], "use_dora": True}),
    ],
)
def test_both_layers_are_as_trained(tmp_path, tied, vocab, targets, options):
    expected = train(tmp_path, tied, vocab, targets, **options)
    torch.testing.assert_close(served(tmp_path), expected)


def test_new_tokens_that_peft_saves_for_one_untied_layer_only_are_refused(tmp_path):
    train(tmp_path, False, VOCAB + 2, [EMBEDDING])
    with pytest.raises(UserError, match="each of the two in target_modules or modules_to_save"):
        served(tmp_path)


@pytest.mark.parametrize("vocab", [VOCAB - 2, VOCAB + 2])
@pytest.mark.parametrize(
    ("targets", "options", "remedy"),
    [
        ([HEAD], {"trainable_token_indices": [4, 2]}, "train without lm_head in target_modules"),
        ([EMBEDDING], {"save_tables": False}, "save_embedding_layers=True"),
    ],
)
def test_a_resize_whose_table_was_not_saved_is_refused_with_its_remedy(tmp_path, vocab, targets, options, remedy):
    train(tmp_path, True, vocab, targets, **options)
    with pytest.raises(UserError, match=f"for {vocab} tokens and the base has {VOCAB}, .*{remedy}"):
        served(tmp_path)
