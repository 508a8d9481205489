"""`lorax-launcher bench` against a server that is not ours: llama.cpp's, with a tiny model of random weights."""

import json
import re
import subprocess

import numpy as np
import pytest

from ..harness import launcher_path, wait_for

HIDDEN, WORDS, SLOTS = 64, 741, 4
BYTES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
VOCAB = len(BYTES) + WORDS


def write_model(gguf, path):
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(1024)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(BYTES + [f"▁w{index}" for index in range(WORDS)])
    kind = gguf.TokenType
    writer.add_token_types([kind.UNKNOWN, kind.CONTROL, kind.CONTROL] + [kind.BYTE] * 256 + [kind.NORMAL] * WORDS)
    linears = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    tensors = {f"blk.0.{name}": rng.normal(0, 0.1, (HIDDEN, HIDDEN)) for name in linears}
    tensors |= {name: np.ones(HIDDEN) for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm")}
    tensors |= {name: rng.normal(0, 0.1, (VOCAB, HIDDEN)) for name in ("token_embd", "output")}
    tensors["output"][: len(BYTES)] = 0  # the server fails a request whose answer is not UTF-8
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def bench(tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tools / "gguf")
        import gguf

        write_model(gguf, folder / "tiny.gguf")
    command = [tools / "llama/bin/llama-server", "--model", "tiny.gguf", "--host", "127.0.0.1", "--port", "0"]
    command += ["--threads", "1", "--parallel", str(SLOTS), "--ctx-size", "2048", "--offline"]
    log = folder / "log"

    def address():
        return re.search(r"listening on (http://\S+)\s", log.read_text(errors="replace"))

    def run(*flags):
        command = [launcher_path(), "bench", "--url", address()[1], "--prompt-tokens", "32", *flags, "--json"]
        return subprocess.run(command, capture_output=True, text=True)

    with log.open("w") as output, subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as server:
        try:
            wait_for(address, 60, log)
            yield run
        finally:
            server.kill()


def test_every_workload_is_measured(bench):
    sizes = ["--vocab-size", str(VOCAB), "--new-tokens", "8", "--requests", "100", "--clients", "4", "--repeats", "1"]
    done = bench(*sizes, "--batch-sizes", f"1,{4 * SLOTS}")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["complete"] and report["server"]["model"] == "tiny.gguf"
    assert [row["workload"] for row in report["rows"]] == ["prefill", "decode", "decode", "burst", "steady"]
    assert all(row["tokens_per_second"] > 0 and row["tokens_per_event"] == 1 for row in report["rows"])
    assert [row["full_batch_gap_ms"] is None for row in report["rows"][1:3]] == [False, True]
    assert "never ran all its streams at once" in done.stderr


def test_an_adapter_that_the_server_ignores_does_not_pass_for_a_free_one(bench):
    done = bench("--vocab-size", str(VOCAB), "--mix", "acme/sql")
    assert done.returncode == 1 and "the base model answered" in done.stderr


def test_a_small_vocabulary_is_met_with_its_flag(bench):
    done = bench()
    assert done.returncode == 1 and "--vocab-size" in done.stderr
