"""Ends a thought that has used up its `thinking_token_budget`."""

from collections.abc import Callable

from lorax_server.pb import shard_pb2 as pb


class Budget:
    """Follows one output's text, to know whether it is in a thought and for how many tokens it has been."""

    def __init__(self, limit: pb.ThinkingBudget, spelling: Callable[[int], bytes]) -> None:
        self.spelling = spelling
        self.opener, self.closer, self.closing_tokens = limit.opener, limit.closer, tuple(limit.closing_tokens)
        self.tokens_left = limit.tokens
        self.text = b""  # all of it until the thought opens, and then only enough to find the closer
        self.is_over = False

    def follow(self, token: int) -> None:
        if self.is_over:
            return
        is_forced = token == self.forced_token()
        self.text += self.spelling(token)
        if self.opener:
            start = self.text.lstrip()
            self.is_over = not (start.startswith(self.opener) or self.opener.startswith(start))
            if not start.startswith(self.opener):
                return
            self.text, self.opener = start[len(self.opener) :], b""
        elif is_forced:
            self.closing_tokens = self.closing_tokens[1:]
        else:
            self.tokens_left -= 1
        self.is_over = self.closer in self.text or not self.closing_tokens
        self.text = self.text[-len(self.closer) :]

    def forced_token(self) -> int | None:
        return None if self.is_over or self.opener or self.tokens_left > 0 else self.closing_tokens[0]
