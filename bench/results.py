"""The results, as tables and as a chart."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from bench.loads import Sample
from bench.proxies import BASELINE, NO_PROXY, OURS, SQUID

_BAR, _WIDTH, _LEFT = 20, 440, 100


@dataclass
class Race:
    work: str
    clients: int
    title: str
    target: float | None = None
    """The multiple of Squid's rate that egressgate must reach."""
    aim: float | None = None
    per: float = 1
    """How many of the generator's operations make one of the title's."""
    squids_work: str | None = None
    """What Squid does instead, if it cannot do this work."""
    samples: dict[str, list[Sample]] = field(default_factory=dict)

    def rates(self, name: str) -> list[float]:
        return [sample.rate / self.per for sample in self.samples[name]]

    def costs(self, name: str) -> list[float]:
        """Return the proxy's CPU seconds for each of the title's operations."""
        return [sample.proxy_cpu / sample.operations * self.per for sample in self.samples[name]]

    def speed_up(self, name: str, over: str = SQUID) -> float:
        return median_ratio(self.rates(name), self.rates(over))

    def cpu_speed_up(self, name: str, over: str = SQUID) -> float:
        """Compare operations for each second of CPU, which is what the rates would be with a whole core each."""
        return median_ratio(self.costs(over), self.costs(name))

    @property
    def met(self) -> bool:
        return self.speed_up(OURS) >= (self.target or 0)


def table(races: list[Race]) -> Iterator[str]:
    yield "| Work | Proxy | Median | Range | Against Squid | CPU for each | Proxy's core | Generator's core |"
    yield "|---|---|--:|--:|--:|--:|--:|--:|"
    for race in races:
        for number, (name, samples) in enumerate(race.samples.items()):
            rates, cpu = race.rates(name), statistics.median(race.costs(name))
            proxy, load = (
                statistics.median(getattr(each, kind) / each.seconds for each in samples)
                for kind in ("proxy_cpu", "load_cpu")
            )
            yield row(
                "" if number else race.title,
                f"**{name}**" if name == OURS else name,
                _figure(statistics.median(rates)),
                f"{_figure(min(rates))} to {_figure(max(rates))}",
                "" if name == SQUID else f"{race.speed_up(name):.2f}",
                "" if name == NO_PROXY else f"{cpu * 1e3:,.0f} ms" if cpu > 0.1 else f"{cpu * 1e6:,.0f} µs",
                "" if name == NO_PROXY else f"{proxy:.0%}",
                f"{load:.0%}",
            )


def targets(races: list[Race]) -> Iterator[str]:
    rivals = [name for name in (SQUID, BASELINE) if name in races[0].samples]
    yield row("Work", *(f"Against {name} | By CPU time" for name in rivals), "Must reach", "Aim", "Result")
    yield "|---|" + "--:|--:|" * (len(rivals) + 1) + "---|"
    for race in races:
        ratios = (f"{race.speed_up(OURS, name):.2f} | {race.cpu_speed_up(OURS, name):.2f}" for name in rivals)
        verdict = "" if race.target is None else "Met" if race.met else "**Missed**"
        yield row(race.title, *ratios, f"{race.target or ''}", f"{race.aim or ''}", verdict)


def delays(race: Race) -> Iterator[str]:
    """Tabulate what an event's delay gains over that with no proxy in the same round."""
    yield row(
        race.title,
        "Events a second",
        "Added to the median",
        "Added to the 99th percentile",
        "CPU for each",
        "Proxy's core",
    )
    yield "|---|" + "--:|" * 5
    for name, samples in race.samples.items():
        if name == NO_PROXY:
            continue
        pairs = list(zip(samples, race.samples[NO_PROXY], strict=True))
        median = statistics.median(each.median_delay - direct.median_delay for each, direct in pairs)
        tail = statistics.median(each.tail_delay - direct.tail_delay for each, direct in pairs)
        yield row(
            f"**{name}**" if name == OURS else name,
            _figure(statistics.median(race.rates(name))),
            f"{median * 1e3:.2f} ms",
            f"{tail * 1e3:.2f} ms",
            f"{statistics.median(race.costs(name)) * 1e6:,.0f} µs",
            f"{statistics.median(each.proxy_cpu / each.seconds for each in samples):.0%}",
        )


def chart(races: list[Race]) -> str:
    shapes, y = [], 6
    for race in races:
        shapes.append(f'<text x="10" y="{(y := y + 24)}" font-weight="bold">{race.title}</text>')
        rates = {name: race.rates(name) for name in race.samples if name != NO_PROXY}
        scale, y = _WIDTH / max(map(max, rates.values())), y + 8
        for name, each in rates.items():
            median, colour = statistics.median(each), "#1a7f64" if name == OURS else "#9aa4ad"
            low, high, middle = _LEFT + min(each) * scale, _LEFT + max(each) * scale, y + _BAR / 2
            shapes += [
                f'<text x="{_LEFT - 8}" y="{y + 15}" text-anchor="end">{name}</text>',
                f'<rect x="{_LEFT}" y="{y + 2}" width="{median * scale:.0f}" height="{_BAR - 4}" fill="{colour}"/>',
                f'<path d="M{low:.0f} {middle}H{high:.0f}" stroke="#222"/>',
                f'<text x="{high + 6:.0f}" y="{y + 15}">{_figure(median)}</text>',
            ]
            y += _BAR
    size = f'width="{_LEFT + _WIDTH + 70}" height="{y + 14}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"


def median_ratio(these: list[float], those: list[float]) -> float:
    """Divide round by round, so that a slow spell of the machine cancels out."""
    return statistics.median(this / that for this, that in zip(these, those, strict=True))


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
