"""`python -m lorax_server.shard --socket PATH`"""

import os
import sys

from lorax_server import rpc
from lorax_server.pb.shard_pb2_grpc import add_ShardServicer_to_server

if __name__ == "__main__":
    os.environ["TORCH_BLAS_PREFER_CUBLASLT"] = "1"  # read on import. Choosing it later prints a warning
    with rpc.importing():
        from lorax_server.shard.service import ShardService

    # A step passes through several threads. At the default of 5 ms, each hand-over could cost most of a step.
    sys.setswitchinterval(0.0002)
    rpc.serve(lambda server: add_ShardServicer_to_server(ShardService(), server), threads=6)
