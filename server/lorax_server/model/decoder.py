"""The decoder. It reads as the maths; adapters and paging live inside the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lorax_server.kernels.interface import DeltaHeads, Kernels, Norm, Update
from lorax_server.layout.batch import Batch
from lorax_server.layout.pages import Pool
from lorax_server.model.collectives import Collectives
from lorax_server.model.weights import Layer, Weights


@dataclass(frozen=True)
class State:
    """What lasts from one call to the next. The addresses never change, so graphs can hold them."""

    pool: Pool
    last_tokens: Tensor  # [slots] int32
    hidden: Tensor  # [rows, hidden]: what `forward` leaves for `logits`


class Decoder:
    def __init__(self, weights: Weights, kernels: Kernels, across: Collectives | None = None) -> None:
        self.spec, self.weights, self.kernels = weights.spec, weights, kernels
        self.across = across or Collectives(weights.sharding.count)

    def forward(self, batch: Batch, state: State, layers: Sequence[int] | None = None) -> None:
        """Stores the rows' KV or moves their state, and leaves their final hidden states in `state.hidden`.

        Warm-up and the self-test run only some `layers`.
        """
        kernels, across, weights, scale = self.kernels, self.across, self.weights, self.spec.residual_scale
        pool, x = state.pool, state.hidden[: batch.shape.rows]
        residual = across.exact_sum(kernels.embed(weights.embedding, state.last_tokens, pool, batch))
        layer_inputs, update = None, None
        if weights.layer_embedding:
            projection, embedding = weights.layer_embedding
            projected = kernels.linear(residual, projection, pool, batch)
            layer_inputs = kernels.layer_inputs(projected, embedding, state.last_tokens, pool, batch)

        for index in range(len(weights.layers)) if layers is None else layers:
            layer = weights.layers[index]
            kernels.add_norm(update, residual, layer.mixer_norm, x, pool, batch)
            change = kernels.linear(self.mix(x, layer, pool, batch), layer.mixer.out, pool, batch)
            update = Update(across.sum(change), layer.mixer_output_norm, scale)

            kernels.add_norm(update, residual, layer.ffn_norm, x, pool, batch)
            update = Update(self.feed_forward(x, residual, layer, pool, batch), layer.ffn_output_norm, scale)

            if (injection := layer.injection) and layer_inputs is not None:
                kernels.add_norm(update, residual, None, x, pool, batch)
                gated = kernels.linear(x, injection.inputs[0], pool, batch, layer_inputs[:, index])
                update = Update(kernels.linear(gated, injection.out, pool, batch), layer.injection_output_norm, scale)
            update = update._replace(output_scale=layer.output_scale)
        kernels.add_norm(update, residual, weights.final_norm, x, pool, batch)

    def mix(self, x: Tensor, layer: Layer, pool: Pool, batch: Batch) -> Tensor:
        kernels, heads = self.kernels, layer.heads
        inputs = [kernels.linear(x, linear, pool, batch) for linear in layer.mixer.inputs]
        if isinstance(heads, DeltaHeads):
            return kernels.delta_rule(inputs[0], inputs[-1][:, -2 * heads.value_heads :], heads, pool, batch)
        mean_squares = self.across.mean(kernels.mean_squares(inputs[0], heads)) if heads.norms_span_heads else None
        return kernels.attend(inputs[0], heads, pool, batch, mean_squares)

    def feed_forward(self, x: Tensor, residual: Tensor, layer: Layer, pool: Pool, batch: Batch) -> Tensor:
        """Summed over the shards."""
        kernels, ffn, routed, change = self.kernels, layer.ffn, layer.routed, None

        def normed(values: Tensor, norm: Norm | None, update: Update | None = None) -> Tensor:
            kernels.add_norm(update, values, norm, out := torch.empty_like(values), pool, batch)
            return out

        if ffn:
            change = kernels.linear(kernels.linear(x, ffn.inputs[0], pool, batch), ffn.out, pool, batch)
        if routed and not routed.norms:
            logits = kernels.linear(x, routed.router, pool, batch)
            change = kernels.experts(x, logits, routed.mixture, change, pool, batch)
        assert change is not None
        if not (routed and (norms := routed.norms)):
            return self.across.sum(change)
        logits = kernels.linear(normed(residual, norms.router), routed.router, pool, batch)
        mixed = kernels.experts(normed(residual, norms.input), logits, routed.mixture, None, pool, batch)
        if self.across.shards > 1:
            change, mixed = self.across.sum(torch.cat([change, mixed])).chunk(2)
        return normed(normed(change, norms.mlp_output), None, Update(mixed, norms.output))

    def logits(self, rows: Tensor, state: State, batch_buffer: Tensor | None) -> Tensor:
        """Float32 `[len(rows), vocab + SPARE_COLUMNS]` for any rows of the last `forward`, listed in `rows[:, 0]`.

        Past a row's own vocabulary they hold anything. Give the pass's buffer if an adapter may change the head.
        """
        kernels, head = self.kernels, self.weights.head
        x = kernels.gather(state.hidden, rows)
        logits = kernels.head_gemm(x, head)
        if self.across.shards > 1:
            gathered = self.across.gather(logits[:, : len(head.weight)])
            whole = logits[:, : len(gathered) * len(head.weight)]
            whole.unflatten(1, (len(gathered), -1)).copy_(gathered.transpose(0, 1))
        return kernels.finish_logits(logits, x, rows, head, state.pool, batch_buffer)
