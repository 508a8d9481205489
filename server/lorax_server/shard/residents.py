"""Works out, once for each upload, what every step will need to know of the adapter."""

from collections.abc import Sequence

import numpy as np

from lorax_server.adapters.packing import Directory, expert_bands
from lorax_server.layout import extras
from lorax_server.layout.plan import Resident, locate_strips
from lorax_server.model.spec import ModelSpec


def resident_in(pages: Sequence[int], directory: Directory, spec: ModelSpec) -> Resident:
    widths = np.array([(it.inputs, it.outputs) for it in spec.modules])
    strips, record = locate_strips(directory.strips, widths, pages, spec.pages.page_tiles), directory.record
    if not len(record):
        return Resident(strips, directory.vocab)
    # The experts' kernels take their workspace from that of a row's bands, so it must have as many as its experts.
    missing = max(expert_bands(directory, spec) - len(strips), 0)
    strips = np.pad(strips, ((0, missing), (0, 0), (0, 0)), constant_values=-1)
    listed = np.array(pages[directory.extras_page :], np.int32)[::-1]
    has_vectors = record[extras.VECTORS : spec.vectors_end].reshape(-1, 2).max(1) >= 0
    embedding, head = spec.sites[spec.names.embedding], spec.sites[spec.names.head]
    return Resident(
        strips,
        directory.vocab,
        np.concatenate([listed, record]),
        record_at=len(listed),
        own_head=bool(has_vectors[head] or (record[extras.HEAD : extras.VECTORS] >= 0).any()),
        vectors=bool(np.delete(has_vectors, [embedding, head]).any()),
    )
