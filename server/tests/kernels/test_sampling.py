import random
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers

from lorax_server.layout.plan import Chunks
from lorax_server.pb import shard_pb2 as pb
from lorax_server.sampling import reference
from lorax_server.sampling.choices import Choices, NewRows
from lorax_server.sampling.draws import DRAW, FIELDS, Stages, Tables, counting
from lorax_server.sampling.grammars import Grammars
from lorax_server.sampling.kernels import sample

from .specs import llama_spec

VOCAB, COLUMNS = 2500, 4500  # a whole span, a part of one, and one that lies past the vocabulary
PROMPT, OUTPUT, END_TOKENS = [3, 9, 9, 14, 20], [9, 5, 5, 5, 21], [2, 7]
STEERING = {
    "repetition_penalty": 1.7,
    "frequency_penalty": 0.6,
    "presence_penalty": -0.4,
    "bias_tokens": [4, 5, 14],
    "bias_values": [2.5, -1, -100],
    "min_tokens": 99,
}
SETTINGS = {
    Stages.PLAIN: [{"top_k": 5, "top_p": 0.5}, {"temperature": 1}, {"temperature": 1e-20, "top_k": 10**6}],
    Stages.SHORTLIST: [
        STEERING,
        {"temperature": 0.9, "top_k": 20, "top_p": 0.6, **STEERING},
        {"temperature": 0.9, "top_k": 6, "raw_logprobs": True, **STEERING},
        {"temperature": 2, "top_k": 1},
        {"temperature": 1.2, "min_p": 0.2},
        {"temperature": 1.2, "min_p": 1},
    ],
    Stages.NUCLEUS: [{"temperature": 1.3, "top_p": 0.8, **STEERING}, {"temperature": 1, "top_p": 1e-9}],
    Stages.ALL: [
        {"temperature": 3, "top_k": 70, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.7, **STEERING},
        {"temperature": 1.5, "typical_p": 0.2},
    ],
}


class Drawn(NamedTuple):
    token: int
    logprob: float
    alternatives: dict[int, float]


class Sampler:
    """Each of `settings` is a request that has `output` so far, and draws from its own row of the logits."""

    def __init__(self, implementation, settings, device="cpu", vocab=VOCAB, columns=COLUMNS, output=OUTPUT):
        self.implementation, self.device, self.count = implementation, device, len(settings)
        self.position = len(PROMPT) + len(output)
        self.tables = Tables.new(torch.full((self.count + 1,), -7, device=device).int(), self.count + 8, columns)
        for table in (self.tables.token_counts, self.tables.biases, self.tables.masks):
            table.fill_(77)  # what an earlier request left
        self.choices, new_rows = Choices(self.count + 1, Grammars()), NewRows([], [])
        for index, setting in enumerate(settings):
            admission = pb.Admission(
                slot=self.count - index,
                prompt_tokens=len(PROMPT),
                sampling={"seed": 2**64 - 1, "alternatives": 3} | setting,
                end_tokens=END_TOKENS,
                history=PROMPT + output,
            )
            self.choices.admit(admission, vocab, new_rows)
        new_rows.write(self.tables, lambda array: torch.from_numpy(array).to(device))

    def draw(self, logits, stages=None):
        index, ones = np.arange(self.count), np.ones(self.count, np.int64)
        chunks = Chunks(self.count - index, ones * (self.position - 1), ones, index, index, 0 * ones, ones, [])
        asked = self.choices.ask(chunks, [], self.count)
        if asked.masks:
            masks = self.tables.masks.cpu()
            asked.masks.write(masks.numpy().view(np.uint32))
            self.tables.masks.copy_(masks)
        self.stages, self.position = asked.stages, self.position + 1
        drawn = self.run(logits, asked.draws, stages or asked.stages)
        assert self.tables.last_tokens.tolist() == [-7, *(each.token for each in reversed(drawn))]
        return drawn

    def verify(self, logits, drafts):
        """For a lone request. Gives the draws that count."""
        one, count = np.ones(1, np.int64), len(drafts)
        starts, tokens = one * (self.position - 1), np.array([-1, *drafts])
        chunks = Chunks(one, starts, one + count, 0 * one, 0 * one, 0 * one, tokens, [], drafts=one * count)
        asked = self.choices.ask(chunks, [], 1 + count)
        masks = self.tables.masks.cpu()
        asked.masks.write(masks.numpy().view(np.uint32))
        self.tables.masks.copy_(masks)
        drawn = self.run(logits, asked.draws, asked.stages)
        drawn = drawn[: counting(asked.draws, np.array([each.token for each in drawn])).sum()]
        assert self.tables.last_tokens.tolist() == [-7, drawn[-1].token]
        self.position += len(drawn)
        return drawn

    def run(self, logits, draws, stages):
        """Adds a padding row, and garbage past the vocabulary."""
        padded = torch.full((len(draws) + 1, self.tables.token_counts.shape[1]), torch.nan, device=self.device)
        padded[:, 1::2] = 1e9
        padded[: len(draws), : logits.shape[1]] = logits
        fields = torch.from_numpy(np.append(draws, np.zeros(1, DRAW)).view(np.int32)).view(-1, FIELDS)
        self.implementation(padded, fields.to(self.device), stages, self.tables)

        def pairs(entries):
            return list(zip(entries[:, 0].tolist(), entries[:, 1].view(torch.float32).tolist(), strict=True))

        return [
            Drawn(*pair, {token: logprob for token, logprob in pairs(others[:count]) if logprob > -np.inf})
            for pair, others, count in zip(
                pairs(self.tables.drawn), self.tables.alternatives, draws["alternatives"], strict=False
            )
        ]


@pytest.fixture
def samplers(target):
    """Makes a `Sampler` on the kernels, and one on the reference."""
    launch = target.world(llama_spec())[1].launch
    return [partial(Sampler, each, device=target.device) for each in (partial(sample, launch), reference.sample)]


def random_logits(rows, vocab=VOCAB):
    """The tokens that are steered are among the likeliest."""
    logits = 3 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(rows))
    logits[:, :24] = 8 + logits[:, :24] / 2
    return logits


def assert_agree(got, wanted, tolerance=1e-5):
    assert [(each.token, list(each.alternatives)) for each in got] == [
        (each.token, list(each.alternatives)) for each in wanted
    ]
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=tolerance)
        assert ours.alternatives == pytest.approx(theirs.alternatives, abs=tolerance)
        assert ours.alternatives.get(ours.token, ours.logprob) == ours.logprob  # to the bit: lm-eval compares them


@pytest.mark.parametrize("stages", Stages, ids=lambda stages: stages.name)
def test_the_kernels_match_the_reference(samplers, stages):
    ours, theirs = (sampler(SETTINGS[stages]) for sampler in samplers)
    logits = random_logits(ours.count)
    logits[1] -= 20  # a floor among negative logits
    for _ in range(2 if stages is Stages.SHORTLIST else 1):  # the second draw is penalised for the first
        assert_agree(ours.draw(logits), theirs.draw(logits))
    assert ours.stages is stages
    assert torch.equal(ours.tables.token_counts, theirs.tables.token_counts)


def test_a_row_gets_the_same_bits_in_any_graph_and_place(samplers):
    settings, logits = [SETTINGS[stages][1] for stages in Stages][:3], random_logits(3)
    together = samplers[0](settings).draw(logits, Stages.ALL)
    assert [samplers[0]([setting]).draw(logits[row : row + 1])[0] for row, setting in enumerate(settings)] == together


def random_setting(rng, vocab):
    choices = {
        "temperature": [0, rng.uniform(0.3, 2), rng.uniform(0.3, 2), 1],
        "top_k": [0, 0, 3, vocab // 3, min(vocab - 1, 64)],
        "top_p": [1, rng.uniform(0.3, 1)],
        "min_p": [0, 0, rng.uniform(0, 0.3)],
        "typical_p": [1, 1, rng.uniform(0.2, 1)],
        "repetition_penalty": [1, rng.uniform(0.5, 2)],
        "frequency_penalty": [0, rng.uniform(-2, 2)],
        "presence_penalty": [0, rng.uniform(-2, 2)],
        "min_tokens": [0, len(OUTPUT) + 1],
        "raw_logprobs": [False, False, False, True],
    }
    biased = rng.sample(range(24), rng.choice([0, 5]))
    bias = {"bias_tokens": biased, "bias_values": [rng.uniform(-9, 4) for _ in biased]}
    return {name: rng.choice(values) for name, values in choices.items()} | bias | {"alternatives": 32}


@pytest.mark.parametrize("vocab", [128_256, 32_001])
def test_the_kernels_match_the_reference_on_a_real_vocabulary(gpu, vocab):
    launch, rng = gpu.world(llama_spec())[1].launch, random.Random(0)
    settings = [random_setting(rng, vocab) | {"typical_p": 1} for _ in range(56)]
    settings += [{"temperature": 1, "top_k": top_k, "typical_p": 0.6} for top_k in (30, 64, 100, 500)]
    logits = random_logits(60, vocab) * torch.linspace(0.5, 1.5, 60)[:, None]
    ours, theirs = (
        Sampler(each, settings, "cuda", vocab, vocab + 1024) for each in (partial(sample, launch), reference.sample)
    )
    # Among so many tokens, rounding may move top-p's cut by one or two, which each hold about 1e-5 of the mass.
    assert_agree(ours.draw(logits), theirs.draw(logits), 2e-4)


def test_a_tie_goes_to_the_lower_token(samplers):
    logits = random_logits(1)
    logits[0, [300, 307, 2400, 2401]] = 20
    for sampler in samplers:
        [drawn] = sampler([{}]).draw(logits)
        assert (drawn.token, list(drawn.alternatives)) == (300, [300, 307, 2400])


def test_top_p_counts_the_tokens_that_tie_with_the_last_of_top_k(samplers):
    logits = torch.zeros(2, VOCAB)
    logits[:, 5], logits[0, 40:2000:40], logits[1, 6] = 6, 4, 4
    settings = [{"temperature": 1, "top_k": 2, "top_p": 0.8}] * 2
    ours, theirs = (sampler(settings).draw(logits) for sampler in samplers)
    assert_agree(ours, theirs)
    assert [list(each.alternatives) for each in ours] == [[5, 40, 80], [5]]


def test_a_mask_may_leave_whole_spans_and_most_of_top_k_empty(samplers):
    draws, logits = np.zeros(3, DRAW), random_logits(3)
    draws["vocab"], draws["mask"], draws["inverse_temperature"], draws["alternatives"] = VOCAB, 2, 0.2, 4
    draws["top_k"], draws["top_p"] = [0, 9, 99], [0, 0.999, 0]
    results = []
    for sampler in (sampler([{}] * 3) for sampler in samplers):
        sampler.tables.masks[1] = 0
        sampler.tables.masks[1, 70], sampler.tables.masks[1, 100] = -(2**31) + 1, 1  # the last is past the vocabulary
        results.append(sampler.run(logits, draws, Stages.ALL))
    assert_agree(*results)
    assert all(each.token in each.alternatives and set(each.alternatives) == {2240, 2271} for each in results[0])


def test_a_target_is_scored_and_leaves_no_trace(samplers):
    draws, logits, targets = np.zeros(2, DRAW), random_logits(2), [0, VOCAB - 1]
    draws["vocab"], draws["raw"], draws["target"], draws["alternatives"] = VOCAB, 1, np.add(targets, 1), [0, 32]
    logprobs = logits.log_softmax(1)
    best = logprobs[1].topk(32)
    wanted = [
        Drawn(0, float(logprobs[0, 0]), {}),
        Drawn(VOCAB - 1, float(logprobs[1, -1]), dict(zip(best.indices.tolist(), best.values.tolist(), strict=True))),
    ]
    for sampler in (sampler([{}] * 2) for sampler in samplers):
        assert_agree(sampler.run(logits, draws, Stages.PLAIN), wanted)
        assert sampler.tables.last_tokens.tolist() == [-7] * 3


def test_a_targets_rank_counts_every_likelier_token_and_the_lower_ids_among_its_equals(samplers):
    draws, logits, targets = np.zeros(3, DRAW), random_logits(3).round(), [0, VOCAB // 2, VOCAB - 1]
    draws["vocab"], draws["raw"], draws["target"] = VOCAB, 1, np.add(targets, 1)
    ranks = 1 + logits.argsort(descending=True, stable=True).argsort()[range(3), targets]
    for sampler in (sampler([{}] * 3) for sampler in samplers):
        sampler.run(logits, draws, Stages.PLAIN)
        assert sampler.tables.ranks[:3].tolist() == ranks.tolist()


def test_logits_that_are_not_finite_spoil_their_own_row_only(samplers):
    logits = random_logits(5)
    logits[0, 7], logits[1, 2100], logits[2, VOCAB - 1], logits[3] = torch.nan, torch.inf, -torch.inf, torch.nan
    settings = [STEERING, {"temperature": 1}, {}, {"temperature": 1, "top_k": 4, "top_p": 0.9}, {}]
    for sampler in samplers:
        drawn = sampler(settings).draw(logits)
        assert [np.isnan(each.logprob) for each in drawn] == [True, True, True, True, False]
        assert all(0 <= each.token < VOCAB for each in drawn)


def by_transformers(logits, setting, output):
    """Its processors in the order of its `generate`, with OpenAI's two penalties after its own."""
    get = pb.Sampling(**{"top_p": 1, "typical_p": 1, "repetition_penalty": 1} | setting)
    counts = torch.tensor(output, dtype=torch.int64).bincount(minlength=len(logits))
    biases = {(token,): value for token, value in zip(get.bias_tokens, get.bias_values, strict=True)}
    processors = [
        biases and transformers.SequenceBiasLogitsProcessor(biases),
        transformers.RepetitionPenaltyLogitsProcessor(get.repetition_penalty),
        lambda _, scores: scores - counts * get.frequency_penalty - (counts > 0) * get.presence_penalty,
        transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), get.min_tokens, END_TOKENS),
    ]
    if get.temperature:
        processors += [
            transformers.TemperatureLogitsWarper(get.temperature),
            get.top_k and transformers.TopKLogitsWarper(get.top_k),
            transformers.TopPLogitsWarper(get.top_p),
            transformers.MinPLogitsWarper(get.min_p),
            get.typical_p < 1 and transformers.TypicalLogitsWarper(get.typical_p),
        ]
    scores = logits[None]
    for processor in filter(None, processors):
        scores = processor(torch.tensor([PROMPT + output]), scores)
    return scores[0].log_softmax(0)


@pytest.mark.parametrize("vocab", [30, 400])
def test_the_reference_gives_the_distribution_that_transformers_gives(vocab):
    """With 30 tokens, the alternatives are the whole distribution."""
    rng = random.Random(vocab)
    settings = [random_setting(rng, vocab) for _ in range(100)]
    sampler, logits = Sampler(reference.sample, settings, vocab=vocab, columns=512), random_logits(100, vocab)
    outputs = [list(OUTPUT) for _ in settings]
    for _ in range(3):
        for drawn, row, setting, output in zip(sampler.draw(logits), logits, settings, outputs, strict=True):
            logprobs = by_transformers(row, setting, output)
            assert logprobs[drawn.token] > -np.inf if setting["temperature"] else drawn.token == logprobs.argmax()
            logprobs = row.log_softmax(0) if setting["raw_logprobs"] else logprobs
            best = logprobs.topk(min(32, int(logprobs.isfinite().sum())))
            alternatives = dict(zip(best.indices.tolist(), best.values.tolist(), strict=True))
            assert_agree([drawn], [Drawn(drawn.token, float(logprobs[drawn.token]), alternatives)], 5e-5)
            output.append(drawn.token)


@pytest.mark.parametrize("setting", [{"temperature": 1}, {"temperature": 1.5, "top_k": 9, "top_p": 0.8}])
def test_draws_follow_that_distribution(setting):
    """They differ by seed along the batch, and by position from step to step."""
    logits, seeds, steps = torch.randn(1, 24, generator=torch.Generator().manual_seed(1)), 50, 40
    settings = [setting | {"seed": seed, "alternatives": 0} for seed in range(seeds)]
    sampler = Sampler(reference.sample, settings, vocab=24, columns=32)
    tokens = [drawn.token for _ in range(steps) for drawn in sampler.draw(logits.expand(seeds, -1))]
    expected = by_transformers(logits[0], setting, OUTPUT).exp() * len(tokens)
    assert ((torch.tensor(tokens).bincount(minlength=24) - expected).abs() <= 4 * expected.sqrt()).all()


@pytest.mark.parametrize("setting", [STEERING, {"temperature": 0.9, "top_k": 20, **STEERING}])
def test_drafts_give_the_bits_and_the_token_counts_of_one_draw_at_a_time(samplers, setting):
    logits = random_logits(7)
    logits[:, 30] = 1.7 * (logits.max(1).values + 1)  # sampled again and again, until its penalty is too high
    for make in samplers:
        plain, drafting = make([setting]), make([setting])
        wanted = [plain.draw(row[None])[0] for row in logits]
        tokens = [each.token for each in wanted]
        assert 1 < tokens.count(30) < len(tokens)
        # The fourth draft is wrong, though those after it are right.
        got = drafting.verify(logits[:6], [*tokens[:3], tokens[3] + 1, tokens[4]])
        assert got + drafting.verify(logits[4:], tokens[4:6]) == wanted
        assert torch.equal(drafting.tables.token_counts, plain.tables.token_counts)
