"""Runs a gRPC service as a child of the launcher: `python -m MODULE --socket PATH`."""

import argparse
import faulthandler
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

UNLIMITED_MESSAGES = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


@contextmanager
def importing() -> Iterator[None]:
    """What torch and transformers import stays for good, and searching it for garbage takes a sixth of that time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def serve(register: Callable[[grpc.Server], None], threads: int) -> None:
    """Serves until standard input closes, which it does however the launcher ends."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--socket", required=True, help="path of the Unix socket to listen on")
    socket = parser.parse_args().socket
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("lorax_server").setLevel(logging.INFO)
    faulthandler.register(signal.SIGUSR1)  # the launcher asks where a hung child is before it kills it

    server = grpc.server(ThreadPoolExecutor(threads), options=UNLIMITED_MESSAGES)
    register(server)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os._exit(0)  # a normal exit would wait for threads that are inside a download or a kernel
