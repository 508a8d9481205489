"""Whole steps through the engine: scored prompts, and draws that depend on tokens still in flight."""

import json
from itertools import islice, zip_longest
from queue import SimpleQueue

import numpy as np
import pytest
import torch

from lorax_server.layout.batch import buckets
from lorax_server.layout.plan import Chunks
from lorax_server.pb import shard_pb2 as pb
from lorax_server.shard.startup import start

PAGES = 4  # of each slot: all the model's positions
END = 98
LETTERS = bytes(range(32, 127))  # token n spells letter n


@pytest.fixture(params=["exact", "padded"])
def engine(model, request):
    """Padded, it uses the row counts that a GPU's graphs have."""
    sizes = {"pool_bytes": 16 << 20, "host_cache_bytes": 0, "max_running_requests": 12}
    engine, _ = start(pb.StartRequest(model_path=str(model.folder), **sizes), "cpu", lambda event: None)
    if request.param == "padded":
        engine.runner.row_buckets, engine.runner.draw_buckets = buckets(512), buckets(engine.runner.max_draws)
    return engine


def run(engine, steps):
    """Every step is queued before the one ahead of it has been reported."""
    reports = SimpleQueue()
    engine.run((pb.Command(step=step) for step in steps), reports.put)
    return [reports.get_nowait().step for _ in steps]


def step(chunks, admissions=(), scorings=()):
    """`chunks` are (slot, start, tokens, samples)."""
    slots, starts, tokens, samples = zip(*chunks, strict=True)
    pages = [admission.slot * PAGES + block for admission in admissions for block in range(PAGES)]
    return pb.Step(
        admissions=admissions,
        block_groups=[0] * len(pages),
        block_slots=[page // PAGES for page in pages],
        block_indices=[page % PAGES for page in pages],
        block_pages=pages,
        chunk_slots=slots,
        chunk_starts=starts,
        chunk_lengths=map(len, tokens),
        chunk_samples=samples,
        tokens=[token for run in tokens for token in run],
        scorings=scorings,
    )


def generate(engine, prompt, admissions, count, so_far=()):
    """Each admission's results: `count` tokens after `prompt`, which ends with the output `so_far`."""
    tokens = [*prompt, *so_far]
    admissions = [
        pb.Admission(slot=slot, prompt_tokens=len(prompt), history=tokens, **fields)
        for slot, fields in enumerate(admissions)
    ]
    steps = [step([(each.slot, 0, tokens, True) for each in admissions], admissions)]
    steps += [step([(each.slot, len(tokens) + n, [-1], True) for each in admissions]) for n in range(count - 1)]
    results = run(engine, steps)
    return [[result.tokens[each.slot] for result in results] for each in admissions], results


def two_passes(chunks, *_):
    return [chunks.between(0, 75), chunks.between(75, chunks.rows)]


@pytest.mark.parametrize("passes", [Chunks.passes, two_passes])
def test_prompts_are_scored_across_chunks_passes_and_slices(engine, model, monkeypatch, passes):
    monkeypatch.setattr(Chunks, "passes", passes)
    long, short, plain = (torch.randint(99, (length,)).tolist() for length in (230, 20, 9))
    admissions = [pb.Admission(slot=slot, prompt_tokens=len(each)) for slot, each in enumerate([long, short, plain])]
    first = step(
        [(2, 0, plain, True), (0, 0, long[:140], False), (1, 0, short, True)],
        admissions,
        # The short one's first rows were scored before a preemption.
        [pb.Scoring(slot=0, targets=long[1:141], alternatives=2), pb.Scoring(slot=1, start=5, targets=short[6:])],
    )
    second = step([(0, 140, long[140:], True)], [], [pb.Scoring(slot=0, start=140, targets=long[141:], alternatives=2)])
    first, second = run(engine, [first, second])

    of_long, of_short, of_plain = (
        model(torch.tensor([each])).logits[0].log_softmax(1) for each in (long, short, plain)
    )
    rows = torch.cat([of_plain[-1:], of_short[-1:], of_long[:140], of_short[5:-1], of_long[-1:], of_long[140:-1]])
    best = rows.argmax(1).tolist()
    tokens = [*best[:2], *long[1:141], *short[6:], best[156], *long[141:]]
    assert [*first.tokens, *second.tokens] == tokens
    assert [*first.logprobs, *second.logprobs] == pytest.approx(rows[range(len(rows)), tokens].tolist(), abs=1e-4)
    assert [*first.alternative_counts, *second.alternative_counts] == [0] * 2 + [2] * 140 + [0] * 15 + [2] * 89
    top = of_long[:-1].topk(2)
    assert [*first.alternative_tokens, *second.alternative_tokens] == top.indices.flatten().tolist()
    logprobs = [*first.alternative_logprobs, *second.alternative_logprobs]
    assert logprobs == pytest.approx(top.values.flatten().tolist(), abs=1e-4)


def test_penalties_see_the_token_in_flight_and_survive_a_preemption(engine, model):
    prompt, options = [5, 9, 2, 77, 31], {"do_sample": False, "max_new_tokens": 30, "eos_token_id": None}
    free, penalised = (
        model.generate(torch.tensor([prompt]), repetition_penalty=penalty, **options)[0, 5:].tolist()
        for penalty in (1.0, 3.0)
    )
    admissions = [{"sampling": {"repetition_penalty": 3}}, {}, {"sampling": {"frequency_penalty": 0.4}}]
    outputs, _ = generate(engine, prompt, admissions, 30)
    assert outputs[:2] == [penalised, free] and free not in (penalised, outputs[2])
    for index in (0, 2):
        assert generate(engine, prompt, [admissions[index]], 10, outputs[index][:20])[0] == [outputs[index][20:]]


def add_grammar(engine, handle, schema):
    lengths = np.array([1] * len(LETTERS) + [0] * 4, "<u4").tobytes()
    engine.grammars.add_vocabulary(pb.Vocabulary(spellings=LETTERS, lengths=lengths, end_tokens=[END]))
    engine.grammars.add_grammar(pb.Grammar(handle=handle, json_schema=json.dumps(schema)))


def verify(engine, prompt, admissions, drafts_of, count):
    """As `generate`, but each gives its entries, and `drafts_of(slot, done)` follow its last token in each step."""
    admissions = [
        pb.Admission(slot=slot, prompt_tokens=len(prompt), history=prompt, **fields)
        for slot, fields in enumerate(admissions)
    ]
    outputs, results, chunks = [[] for _ in admissions], [], [(it.slot, 0, prompt, True) for it in admissions]
    while chunks:
        command = step(chunks, () if results else admissions)
        command.chunk_drafts.extend(len(tokens) - 1 if results else 0 for _, _, tokens, _ in chunks)
        command.look_ahead = 4 * (len(results) % 3 != 2)
        results += run(engine, [command])
        entries = iter(entries_of(results[-1]))
        for (slot, *_), accepted in zip_longest(chunks, results[-1].accepted, fillvalue=0):
            outputs[slot] += islice(entries, 1 + accepted)
        assert next(entries, None) is None
        chunks = [
            (slot, len(prompt) + len(done) - 1, [-1, *drafts_of(slot, len(done))[: count - len(done) - 1]], True)
            for slot, done in enumerate(outputs)
            if len(done) < count
        ]
    return outputs, results


def entries_of(result):
    """Each is a token, its logprob, its alternatives and its error."""
    others = iter(result.alternative_tokens)
    for index, (token, logprob) in enumerate(zip(result.tokens, result.logprobs, strict=True)):
        count = result.alternative_counts[index] if result.alternative_counts else 0
        yield token, pytest.approx(logprob, abs=1e-4), list(islice(others, count)), result.grammar_errors.get(index)


def text_of(tokens):
    return bytes(LETTERS[token] for token in tokens[: tokens.index(END)]).decode()


def test_grammars_share_steps_with_free_requests_and_survive_a_preemption(engine):
    add_grammar(engine, 1, {"type": "string", "pattern": "^[a-f]{8}$"})
    guided = [{"grammar": 1, "sampling": {"temperature": 1, "seed": seed}} for seed in range(11)]
    (free, *outputs), results = generate(engine, [5, 9], [{}, *guided], 11)
    texts = [json.loads(text_of(output)) for output in outputs]
    assert len(set(texts)) > 5 and all(len(text) == 8 and set(text) <= set("abcdef") for text in texts)
    assert not any(result.grammar_errors for result in results)
    assert generate(engine, [5, 9], [{}], 11)[0] == [free]
    assert generate(engine, [5, 9], guided[:1], 7, outputs[0][:4])[0] == [outputs[0][4:]]


def test_min_tokens_holds_back_end_tokens_unless_a_grammar_is_complete(engine):
    add_grammar(engine, 1, {"type": "integer"})
    add_grammar(engine, 2, {"const": 7})
    eager = {"end_tokens": [END], "sampling": {"bias_tokens": [END], "bias_values": [100], "min_tokens": 4}}
    digits = {"bias_tokens": [END, LETTERS.index(b"3")], "bias_values": [100, 50], "min_tokens": 4}
    outputs, _ = generate(
        engine, [5, 9], [eager, eager | {"grammar": 1, "sampling": digits}, eager | {"grammar": 2}], 5
    )
    assert [output.index(END) for output in outputs] == [4, 4, 1]


@pytest.mark.parametrize("wrong_every", [1, 4, 99])
def test_drafts_change_no_token_whatever_a_request_asks_for(engine, wrong_every):
    add_grammar(engine, 1, {"type": "string", "pattern": "^([a-f]{2}-[0-9])+$", "minLength": 40})
    budget = {"tokens": 7, "closer": b"</>", "closing_tokens": [LETTERS.index(letter) for letter in b"</>"]}
    thinking = json.dumps({"grammars": [{"lark_grammar": 'start: /[a-z]*/ "</>" /[0-9]{40}/'}]})
    engine.grammars.add_grammar(pb.Grammar(handle=2, grammars=thinking, budget=budget))
    hot, few = {"temperature": 1, "seed": 3, "alternatives": 2}, {"bias_tokens": [4, 5, 6], "bias_values": [9] * 3}
    admissions = [
        {},
        {"sampling": hot | {"top_p": 0.9}},
        {"sampling": few | {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.2}},
        {"sampling": hot | few | {"bad_words": [{"tokens": [4, 5]}, {"tokens": [6, 6, 4]}]}},
        {"sampling": {"bias_tokens": [END], "bias_values": [100], "min_tokens": 13}, "end_tokens": [END]},
        {"sampling": hot, "grammar": 1},
        {"sampling": hot, "grammar": 2},
    ]
    wanted, _ = verify(engine, [5, 9], admissions, lambda *_: [], 24)
    drafts = [[(it[0] + (n % wrong_every == 0)) % 99 for n, it in enumerate(output, 1)] for output in wanted]
    got, results = verify(engine, [5, 9], admissions, lambda slot, done: drafts[slot][done : done + 3 + slot], 24)
    assert [[(t, logprob.expected, *rest) for t, logprob, *rest in output] for output in got] == [
        list(map(tuple, output)) for output in wanted
    ]
    assert len(results) == {1: 24, 4: 7, 99: 7}[wrong_every]
    assert results[1].accepted == {1: [], 4: [2] * 7, 99: [3, 4, 5, 6, 7, 8, 9]}[wrong_every]
    assert bytes(LETTERS[it[0]] for it in got[6][7:10]) == b"</>"


def test_a_grammar_that_fails_after_a_draft_fails_the_request_only_if_that_is_accepted(engine):
    add_grammar(engine, 1, {"enum": ["aé", "bcd"]})
    quote, a, b = (LETTERS.index(letter) for letter in b'"ab')
    admissions = [{"grammar": 1, "sampling": {"bias_tokens": [token], "bias_values": [100]}} for token in (b, a)]
    outputs, _ = verify(engine, [5, 9], admissions, lambda _, done: [a] * (done == 1), 3)
    assert [[it[0] for it in output[:2]] for output in outputs] == [[quote, b], [quote, a]]
    assert [[it[3] is not None for it in output] for output in outputs] == [[False] * 3, [False, False, True]]


def test_what_a_grammar_forces_next_is_reported_up_to_the_first_choice(engine):
    add_grammar(engine, 1, {"enum": ["abcdef1", "abcdef2"]})
    _, results = verify(engine, [5, 9], [{}, {"grammar": 1}], lambda *_: [], 7)
    forced = [{entry: bytes(LETTERS[t] for t in it.tokens) for entry, it in each.forced.items()} for each in results]
    assert forced == [{1: b"abcd"}, {1: b"bcde"}, {}, {1: b"def"}, {1: b"ef"}, {}, {}]


def test_a_grammar_that_cannot_go_on_fails_its_own_draws_only(engine):
    add_grammar(engine, 1, {"const": "aé"})  # no token spells the second letter
    (free, _), results = generate(engine, [5, 9], [{}, {"grammar": 1}], 4)
    assert [list(result.grammar_errors) for result in results] == [[], [], [1], [1]]
    assert "no text that the model can spell fits it" in results[2].grammar_errors[1]
    assert generate(engine, [5, 9], [{}], 4)[0] == [free]
