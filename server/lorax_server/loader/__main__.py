"""`python -m lorax_server.loader --socket PATH`"""

import ctypes
import sys

from lorax_server import rpc
from lorax_server.pb import loader_pb2_grpc

# Started only as needed. The router bounds its calls, and a bound here would let stalled sources delay the others.
THREADS = 1 << 20
M_ARENA_MAX = -8  # glibc's number for this setting
# Freed memory is reused only within its arena, and by default nearly every thread gets its own. Loads that take turns
# for memory would then each leave theirs behind.
MALLOC_ARENAS = 2
# A thread that hashes or packs needs the GIL every millisecond, for an instant. By default it would wait 5 ms each time
# for another load that is checking its tensors in Python.
SWITCH_SECONDS = 0.0002

if __name__ == "__main__":
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_ARENA_MAX, MALLOC_ARENAS)
    sys.setswitchinterval(SWITCH_SECONDS)
    with rpc.importing():
        from lorax_server.loader.hub import prepare_library
        from lorax_server.loader.service import LoaderService

    prepare_library()
    rpc.serve(lambda server: loader_pb2_grpc.add_LoaderServicer_to_server(LoaderService(), server), THREADS)
