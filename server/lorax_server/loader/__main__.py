"""`python -m lorax_server.loader --socket PATH`"""

from lorax_server import rpc
from lorax_server.pb import loader_pb2_grpc

# Started only as needed. The router bounds its calls, and a bound here would let stalled sources delay the others.
THREADS = 1 << 20

if __name__ == "__main__":
    with rpc.importing():
        from lorax_server.loader.hub import prepare_library
        from lorax_server.loader.service import LoaderService

    prepare_library()
    rpc.serve(lambda server: loader_pb2_grpc.add_LoaderServicer_to_server(LoaderService(), server), THREADS)
