"""The benchmark's table and plot."""

import math
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import machine
from benchmarks.contenders import Sample

_DOCS = Path(__file__).parents[1] / "docs"
# For each block of figures: its table's columns, by the field of a Sample, with their titles and digits.
_COLUMNS = {
    "serving": {"per_second": ("Requests/s", 0), "p50_ms": ("p50, ms", 1), "p99_ms": ("p99, ms", 1)},
    "generation": {"per_second": ("Tokens/s", 0), "first_token_ms": ("First token, ms", 0)},
}


@dataclass(frozen=True)
class Comparison:
    title: str
    other: str
    own_samples: list[Sample]
    other_samples: list[Sample]
    memory_mb: tuple[float | None, float | None]
    target: float | None
    # Why the ratio cannot count as meeting its target.
    caveat: str
    # The ratio is then the other's time over ours.
    by_first_token: bool

    @property
    def ratios(self) -> list[float]:
        pairs = zip(self.own_samples, self.other_samples, strict=True)
        if self.by_first_token:
            return sorted((other.first_token_ms or 0) / (own.first_token_ms or math.nan) for own, other in pairs)
        return sorted(own.per_second / other.per_second for own, other in pairs)

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    def row(self, block: str) -> str:
        def both(figure: str, digits: int) -> str:
            if self.by_first_token and figure == "per_second":
                return "- / -"
            values = ([getattr(sample, figure) for sample in side] for side in (self.own_samples, self.other_samples))
            return " / ".join("-" if None in side else f"{statistics.median(side):,.{digits}f}" for side in values)

        verdict = "**missed**" if self.ratio < (self.target or 0) else "not shown" if self.caveat else "met"
        aim = f"{self.target:g}, {verdict}" if self.target else ""
        memory = " / ".join(f"{size:.0f}" if size else "-" for size in self.memory_mb)
        ratio = f"**{self.ratio:.2f}** ({self.ratios[0]:.2f} to {self.ratios[-1]:.2f})"
        ratio += f"; {self.caveat}" if self.caveat else ""
        figures = (both(figure, digits) for figure, (_, digits) in _COLUMNS[block].items())
        cells = [self.title, self.other, ratio, aim, *figures, memory]
        return f"| {' | '.join(cells)} |"


@dataclass
class Results:
    block: str
    comparisons: list[Comparison] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)

    def add(self, comparison: Comparison) -> None:
        self.comparisons.append(comparison)
        print(f"{comparison.title} against {comparison.other}: {comparison.ratio:.2f}", flush=True)

    def markdown(self) -> str:
        figures = (title for title, _ in _COLUMNS[self.block].values())
        titles = ["Workload", "Against", "Ratio (range)", "Aim", *figures, "Memory, MB"]
        lines = [
            f"| {' | '.join(titles)} |",
            "|---" * len(titles) + "|",
            *(comparison.row(self.block) for comparison in self.comparisons),
            "",
            "| Also measured | |",
            "|---|---|",
            *(f"| {name} | {text} |" for name, text in (self.facts | machine.facts()).items()),
        ]
        return "\n".join(lines) + "\n"


def publish(results: Results) -> None:
    page = _DOCS / "performance.md"
    block = rf"(?<=<!-- make bench writes {results.block} from here -->\n).*?(?=<!-- to here -->)"
    page.write_text(re.sub(block, lambda _: results.markdown(), page.read_text(), flags=re.DOTALL))
    if results.block == "serving":
        (_DOCS / "performance.svg").write_text(_plot(results.comparisons))


def _plot(comparisons: list[Comparison]) -> str:
    """Bars from 1x on a scale of doublings, with the range over the rounds."""

    def x(ratio: float) -> float:
        return round(560 + 60 * min(max(math.log2(ratio), -4), 3), 1)

    height = 26 * len(comparisons) + 40
    shapes = [f'<rect width="800" height="{height}" fill="white"/>']
    for tick in (0.125, 0.25, 0.5, 1, 2, 4, 8):
        shapes.append(f'<path d="M{x(tick)} 8V{height - 28}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        shapes.append(f'<text x="{x(tick)}" y="{height - 12}" text-anchor="middle">{tick:g}x</text>')
    for place, each in enumerate(comparisons):
        y, colour = 22 + 26 * place, "#2a7ab0" if each.ratio >= 1 else "#d9822b"
        shapes.append(f'<text x="8" y="{y + 4}">{each.title} against {each.other}</text>')
        shapes.append(f'<path d="M{x(1)} {y}H{x(each.ratio)}" stroke="{colour}" stroke-width="16"/>')
        shapes.append(f'<path d="M{x(each.ratios[0])} {y}H{x(each.ratios[-1])}" stroke="#222"/>')
        shapes.append(f'<text x="792" y="{y + 4}" text-anchor="end">{each.ratio:.2f}x</text>')
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {height}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening, *shapes, "</svg>\n"])
