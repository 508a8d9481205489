"""Resolves a merge. Each part is located as it would be alone, so the caller's access to each is checked every time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Final, TypeVar

from lorax_server.adapters import cancellation
from lorax_server.adapters.builder import Builder, adapter_in
from lorax_server.adapters.cache import CachedAdapter
from lorax_server.adapters.config import parse_config
from lorax_server.adapters.folder import Folder
from lorax_server.adapters.merge import STRATEGIES, MergePart, Recipe, merge
from lorax_server.errors import UserError
from lorax_server.loader.sources import Located, Sources
from lorax_server.pb import loader_pb2 as pb

Result = TypeVar("Result")

PARTS_AT_ONCE: Final = 8
RESULT_EXPANSION: Final = 2  # the result is float32, and the parts' files may be 16-bit


def resolve_merge(request: pb.Merge, sources: Sources, builder: Builder) -> tuple[CachedAdapter, list[Located]]:
    recipe = Recipe(tuple(request.weights), request.strategy, request.density, request.majority_sign_method)
    if recipe.strategy not in STRATEGIES or not 0 < len(request.parts) == len(recipe.weights):
        raise UserError(f"a merge needs one weight for each adapter, and a strategy among {', '.join(STRATEGIES)}")
    names = [part.id for part in request.parts]
    parts = _for_each(names, lambda index: sources.locate(request.parts[index]))

    def build() -> CachedAdapter:
        with ExitStack() as downloads:
            downloads.enter_context(sources.turn_for(parts))
            folders = _for_each(names, lambda index: downloads.enter_context(parts[index].open()))
            return _build(names, folders, recipe, builder, downloads.close)

    identities = tuple(part.identity for part in parts)
    return build() if None in identities else builder.remembered((identities, recipe), build), parts


def _build(
    names: Sequence[str], folders: Sequence[Folder], recipe: Recipe, builder: Builder, when_read: Callable[[], None]
) -> CachedAdapter:
    weights_bytes = sum(folder.weights_bytes for folder in folders)
    builder.check_size("the merge", weights_bytes * (1 + RESULT_EXPANSION))
    size = sum(folder.memory_bytes for folder in folders) + weights_bytes * RESULT_EXPANSION
    with builder.reading(size, is_merge=True):
        contents = _for_each(names, lambda index: folders[index].read())
        when_read()
        version = recipe.version([content.version for content in contents])

        def part(index: int) -> MergePart:
            content = contents[index]
            adapter = adapter_in(folders[index], content, builder.base)
            return MergePart(names[index], content.version, adapter, parse_config(content.config))

        return builder.cache.find(version) or builder.store(
            version, merge(_for_each(names, part), recipe, builder.base), is_merge=True
        )


def _for_each(names: Sequence[str], work: Callable[[int], Result]) -> list[Result]:
    """Several at once, so that waits for several sources do not add up. An error says which part it is about."""

    def run(index: int) -> Result:
        try:
            return work(index)
        except UserError as error:
            raise type(error)(f"its part {names[index]!r:.200}: {error}") from None

    with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
        return list(pool.map(cancellation.inherited(run), range(len(names))))
