from lorax_server.adapters.packed_file import write_packed
from lorax_server.adapters.packing import Layout


def write_packed_file(path, spec, adapter, dtype):
    """As a new file, like the disk cache, so that a reader of the old one keeps it."""
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        write_packed(file.fileno(), Layout(spec, adapter).pack(dtype), adapter)
