"""Rules out each token that would complete one of a request's `bad_words`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from queue import SimpleQueue


class BadWords:
    """Calls of `banned` and `follow` alternate, on two threads, as those of a `Guide` do."""

    def __init__(self, words: Iterable[Sequence[int]], output: Sequence[int]) -> None:
        self.endings: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by the tokens before them
        for *start, last in words:
            self.endings[tuple(start)].append(last)
        self.lengths = {len(start) for start in self.endings}
        self.output: list[int] = []
        self.error: str | None = None
        self.news: SimpleQueue[Sequence[int]] = SimpleQueue()
        self.news.put(output)

    def follow(self, token: int) -> None:
        self.news.put((token,))

    def banned(self) -> list[int]:
        """Waits for the last token."""
        self.output += self.news.get()
        starts = (tuple(self.output[len(self.output) - n :]) for n in self.lengths if n <= len(self.output))
        return [token for start in starts for token in self.endings.get(start, ())]
