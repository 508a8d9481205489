"""The shard's gRPC face: `proto/shard.proto`."""

import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import grpc

from lorax_server.errors import UserError
from lorax_server.pb import shard_pb2 as pb
from lorax_server.sampling.checker import Checker
from lorax_server.sampling.guidance import GrammarError
from lorax_server.shard.engine import Engine
from lorax_server.shard.placement import take_gpu
from lorax_server.shard.probe import probe
from lorax_server.shard.startup import start

log = logging.getLogger(__name__)
Message = TypeVar("Message")


class ShardService:
    def __init__(self) -> None:
        self.device: pb.Device | None = None
        self.engine: Engine | None = None
        self.checker = Checker()

    def Probe(self, request: pb.ProbeRequest, context: grpc.ServicerContext) -> pb.Device:
        try:
            take_gpu(request.placement)
            self.device = probe(request.device)
        except UserError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        assert self.device is not None
        return self.device

    def Start(self, request: pb.StartRequest, context: grpc.ServicerContext) -> Iterator[pb.StartEvent]:
        def work(send: Callable[[pb.StartEvent | Exception], None]) -> None:
            assert self.device is not None, "Probe comes first"
            self.engine, info = start(request, self.device.kind, send)
            send(pb.StartEvent(ready=info))

        return stream(work, context)

    def Run(self, commands: Iterator[pb.Command], context: grpc.ServicerContext) -> Iterator[pb.Report]:
        def work(send: Callable[[pb.Report | Exception], None]) -> None:
            assert self.engine is not None, "Start comes first"
            self.engine.run(commands, send)

        context.send_initial_metadata(())  # the caller waits for it before it sends a command
        return stream(work, context)

    def AddVocabulary(self, request: pb.Vocabulary, context: grpc.ServicerContext) -> pb.Added:
        assert self.engine is not None, "Start comes first"
        return add(self.engine.grammars.add_vocabulary, request, context)

    def AddGrammar(self, request: pb.Grammar, context: grpc.ServicerContext) -> pb.Added:
        assert self.engine is not None, "Start comes first"
        return add(partial(self.engine.grammars.add_grammar, is_wanted=context.is_active), request, context)

    def CheckJson(self, request: pb.JsonText, context: grpc.ServicerContext) -> pb.Verdict:
        return pb.Verdict(breach=self.checker.breach(request.json_schema, request.text))


def add(work: Callable[[Message], pb.Added], request: Message, context: grpc.ServicerContext) -> pb.Added:
    try:
        added = work(request)
    except GrammarError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    return added


def stream(
    work: Callable[[Callable[[Message | Exception], None]], None], context: grpc.ServicerContext
) -> Iterator[Message]:
    """Runs `work` on a thread of its own and yields what it sends. An exception, sent or raised, ends the call."""
    outbox: SimpleQueue[Message | Exception | None] = SimpleQueue()

    def run() -> None:
        try:
            work(outbox.put)
        except grpc.RpcError:
            pass  # the caller has gone
        except Exception as error:
            outbox.put(error)
        outbox.put(None)

    threading.Thread(target=run, daemon=True).start()
    while (message := outbox.get()) is not None:
        if isinstance(message, UserError):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(message))
        elif isinstance(message, Exception):
            log.error("the shard cannot go on", exc_info=message)
            context.abort(grpc.StatusCode.INTERNAL, f"{type(message).__name__}: {message}"[:2000])
        else:
            yield message
