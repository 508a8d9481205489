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
        self.news: SimpleQueue[Sequence[int]] = SimpleQueue()
        self.news.put(output)

    def follow(self, tokens: Sequence[int]) -> None:
        self.news.put(tokens)

    def banned(self, drafts: Sequence[int] = ()) -> list[list[int]]:
        """After the output, and after each of the drafts. Waits for the last tokens."""
        self.output += self.news.get()
        recent = self.output[-max(self.lengths) - 1 :]
        return [self.banned_after([*recent, *drafts[:count]]) for count in range(len(drafts) + 1)]

    def banned_after(self, tokens: list[int]) -> list[int]:
        starts = (tuple(tokens[len(tokens) - n :]) for n in self.lengths if n <= len(tokens))
        return [token for start in starts for token in self.endings.get(start, ())]
