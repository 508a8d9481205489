"""The gRPC face of the loader: proto/loader.proto."""

import logging
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import grpc

from lorax_server.adapters import cancellation
from lorax_server.errors import UserError
from lorax_server.loader.errors import NotFoundError, NotReadyError, OutsideRootsError, SourceError
from lorax_server.loader.models import fetch_model
from lorax_server.loader.resolver import Resolver
from lorax_server.loader.tokenizer import build_tokenizer
from lorax_server.pb import loader_pb2 as pb
from lorax_server.pb import loader_pb2_grpc

log = logging.getLogger(__name__)

CODES: Final[dict[type[Exception], grpc.StatusCode]] = {
    OutsideRootsError: grpc.StatusCode.PERMISSION_DENIED,
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    SourceError: grpc.StatusCode.ABORTED,  # not UNAVAILABLE, which gRPC uses for a loader that is gone
    NotReadyError: grpc.StatusCode.ABORTED,
}
MAX_QUOTED_ID: Final = 300
MAX_MESSAGE_BYTES: Final = 2000  # a status travels in a header, percent-encoded, and clients cap those at 8 KiB


class LoaderService(loader_pb2_grpc.LoaderServicer):
    def __init__(self) -> None:
        self._resolver: Resolver | None = None

    def FetchModel(self, request: pb.FetchModelRequest, context: grpc.ServicerContext) -> Iterator[pb.FetchModelEvent]:
        with _reported(context, [request.token]):
            yield from fetch_model(request)

    def BuildTokenizer(self, request: pb.BuildTokenizerRequest, context: grpc.ServicerContext) -> pb.BuiltTokenizer:
        with _reported(context):
            return build_tokenizer(Path(request.model_path), request.model_id)

    def Configure(self, request: pb.ConfigureRequest, context: grpc.ServicerContext) -> pb.ConfigureResponse:
        with _reported(context):
            self._resolver = Resolver(request)
        return pb.ConfigureResponse()

    def Resolve(self, request: pb.ResolveRequest, context: grpc.ServicerContext) -> pb.ResolvedAdapter:
        tokens = [request.token, *(part.token for part in request.merge.parts)]
        with _reported(context, tokens, f"adapter {request.id[:MAX_QUOTED_ID]!r}: "):
            if self._resolver is None:
                raise NotReadyError("the loader has not been told the base model yet; try again in a moment")
            with cancellation.only_while(context.is_active):
                return self._resolver.resolve(request)


@contextmanager
def _reported(context: grpc.ServicerContext, tokens: Sequence[str] = (), subject: str = "") -> Iterator[None]:
    """Ends the call with a status for any error. Libraries may quote a request's headers, so tokens are cut out."""

    def redact(text: str) -> str:
        for token in tokens:
            if len(token) >= 8:  # anything shorter is no secret, and cutting it out would garble the message
                text = text.replace(token, "[token]")
        return text

    try:
        yield
        return
    except UserError as error:
        code, message = CODES.get(type(error), grpc.StatusCode.FAILED_PRECONDITION), str(error)
    except cancellation.Cancelled:
        code, message = grpc.StatusCode.CANCELLED, "nobody waits for it any more"
    except MemoryError:
        code, message = grpc.StatusCode.RESOURCE_EXHAUSTED, "the loader ran out of memory; give the server more"
    except Exception as error:
        log.error("%s", redact(traceback.format_exc()))
        code, message = grpc.StatusCode.INTERNAL, f"the loader failed ({type(error).__name__}); see the server's log"
    context.abort(code, _shortened(redact(subject + message)))


def _shortened(message: str) -> str:
    """Cuts from the middle, to keep both the cause and the remedy."""
    data, half = message.encode(errors="backslashreplace"), MAX_MESSAGE_BYTES // 2
    if len(data) > MAX_MESSAGE_BYTES:
        data = data[:half] + b"..." + data[-half:]
    return data.decode(errors="ignore")
