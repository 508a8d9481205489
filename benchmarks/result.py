"""A measured figure beside its target."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    name: str
    measured: float
    unit: str
    limit: float | None  # `None`: the figure is only reported
    at_least: bool = False
    detail: str = ""

    @property
    def met(self) -> bool | None:
        if self.limit is None:
            return None
        return self.measured >= self.limit if self.at_least else self.measured <= self.limit

    def cells(self) -> list[str]:
        measured = f"{self.measured:.4g}{self.unit}"
        if self.limit is None:
            return [self.name, measured, "", "", self.detail]
        target = f"{'at least' if self.at_least else 'at most'} {self.limit:.4g}{self.unit}"
        return [self.name, measured, target, "met" if self.met else "MISSED", self.detail]

    def __str__(self) -> str:
        name, measured, target, verdict, detail = self.cells()
        judged = f", target {target}, {verdict}" if target else ""
        return f"{name}: {measured}{judged}" + (f" ({detail})" if detail else "")


def markdown(titles: list[str], rows: list[list[str]]) -> str:
    """Columns are padded so that it also reads well in a terminal, except a last one of long remarks."""
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    if widths[-1] > 40:
        widths[-1] = len(titles[-1])
    lines = [titles, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
