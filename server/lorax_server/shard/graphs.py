"""Runs passes on the GPU, as CUDA graphs, so that it need not wait for the host between them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from lorax_server.layout.batch import DECODE_ONLY_ROWS, Limits, Shape, buckets, forward_shapes
from lorax_server.model.decoder import Decoder, State
from lorax_server.sampling.choices import NewRows, Row
from lorax_server.sampling.draws import DrawShape, Sample, draw_shapes
from lorax_server.shard.runner import Event, Runner


def graph_shapes(limits: Limits) -> list[Shape | DrawShape]:
    return [*forward_shapes(limits), *draw_shapes(limits)]


class GpuRunner(Runner):
    row_buckets: list[int]

    def __init__(self, decoder: Decoder, sample: Sample, state: State, limits: Limits) -> None:
        self.stream = torch.cuda.Stream()
        super().__init__(decoder, sample, state, limits)
        self.row_buckets, self.draw_buckets = buckets(limits.rows), buckets(self.max_draws)
        self.shapes = graph_shapes(limits)
        self.graphs: dict[Shape | DrawShape, torch.cuda.CUDAGraph] = {}
        torch.cuda.synchronize()  # the tables may lie in memory that the default stream is still using
        # CUDA loads torch's kernels on first use, which must not be among the steps.
        tokens = np.arange(2)
        token_counts, biases = Row(0, tokens, tokens.astype(np.int16)), Row(0, tokens, tokens.astype(np.float32))
        self.admit(NewRows([token_counts], [biases]))

    def on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream)

    def record_event(self) -> Event:
        event: torch.cuda.Event = self.stream.record_event(torch.cuda.Event(enable_timing=True))
        return event

    def run(self, shape: Shape | DrawShape) -> None:
        if self.graphs:
            self.graphs[shape].replay()
        else:
            self.launch(shape)

    def capture(self, progress: Callable[[int, int], None]) -> None:
        memory, shapes = torch.cuda.graph_pool_handle(), self.shapes
        with self.on_device():
            for shape in shapes:
                graph = self.graphs[shape] = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")
                self.launch(shape)
                graph.capture_end()
                if shape.rows <= DECODE_ONLY_ROWS:
                    graph.replay()  # the first replay uploads the graph, which would show in so short a step
                progress(len(self.graphs), len(shapes))
        self.stream.synchronize()
