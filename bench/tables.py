"""Renders results as Markdown."""

from collections.abc import Iterable
from statistics import geometric_mean

from bench import scores
from bench.formats import BF16, FORMATS, Format
from bench.results import Cell, Outcome, Results, SuiteEntry, select_suite
from bench.suites import OURS, OWN, PLAIN

_SKEW_EXPERTS_SHOWN = 4


def format_time(microseconds: float) -> str:
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:.0f}"


def format_outcome(outcome: Outcome | None) -> str:
    if outcome is None:
        return "not run"
    return format_time(outcome["us"]) if outcome["status"] == "ok" else outcome["status"]


def format_table(heading: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [heading, *rows]]
    lines.insert(1, "|---" * len(heading) + "|")
    return "\n".join(lines)


def _format_ratio(cell: Cell, own: str) -> str:
    ratio = scores.find_ratio(cell, own)
    if ratio is None:
        return ""
    return f"**{ratio:.2f}**" if ratio < 1 else f"{ratio:.2f}"


def _format_tflops(tflops: float | None) -> str:
    return "" if tflops is None else f"{tflops:.{1 if tflops < 100 else 0}f}"


def _render_times(
    results: Results, format: Format, contenders: list[str], cells: list[Cell]
) -> str:
    columns = {
        "Shape": [cell["shape"] for cell in cells],
        "Tokens": [str(cell["tokens"]) for cell in cells],
        "Floor": [format_time(cell["floor_us"]) for cell in cells],
    }
    for name in contenders:
        columns[name] = [format_outcome(cell["contenders"].get(name)) for cell in cells]
    for own, heading in (OURS, "Ratio"), (PLAIN, "Ratio, plain"):
        if own in contenders and set(contenders) - set(OWN):
            columns[heading] = [_format_ratio(cell, own) for cell in cells]
    ratios = [scores.find_baseline_ratio(results, cell) for cell in cells]
    if any(ratios):
        columns[f"Over {format.baseline}"] = [f"{ratio:.2f}" if ratio else "" for ratio in ratios]
    if OURS in contenders and format != BF16:
        columns["Our TFLOPS"] = [_format_tflops(scores.find_tflops(results, c)) for c in cells]
    return format_table(list(columns), map(list, zip(*columns.values(), strict=True)))


def _render_baseline(results: Results, format: Format, cells: list[Cell]) -> str:
    pairs = [(r, cell) for cell in cells if (r := scores.find_baseline_ratio(results, cell))]
    if not pairs:
        return ""
    highest, worst = max(pairs, key=lambda pair: pair[0])
    return (
        f"Our {format.name} time over our {format.baseline} time, in {len(pairs)} of {len(cells)} "
        f"cells: geometric mean {geometric_mean(ratio for ratio, _ in pairs):.3f}, "
        f"maximum {highest:.3f} ({worst['shape']}, T = {worst['tokens']})."
    )


def _render_summary(cells: list[Cell]) -> str:
    summary = scores.summarize(cells)
    if summary is None:
        return ""
    worst = summary.worst
    text = (
        f"The ratio is the fastest peer's time over ours. Geometric mean {summary.mean:.3f}, "
        f"minimum {summary.lowest:.3f} ({worst['shape']}, T = {worst['tokens']}). "
        f"Losing cells, in bold: {summary.losing} of {summary.compared}."
    )
    if summary.compared < len(cells):
        text += f" Cells without a ratio, which these leave out: {len(cells) - summary.compared}."
    if plain := scores.summarize(cells, PLAIN):
        text += f" With plain weights: geometric mean {plain.mean:.3f}, minimum {plain.lowest:.3f}."
    return text


def _render_problems(cells: list[Cell]) -> str:
    counts: dict[str, list[str]] = {}
    for cell in cells:
        for name, outcome in cell["contenders"].items():
            if outcome["status"] != "ok":
                line = f"- {name}, {cell['shape']}: {outcome['status']}: {outcome['reason']}"
                counts.setdefault(line, []).append(str(cell["tokens"]))
    return "\n".join(f"{line} (T = {', '.join(tokens)})" for line, tokens in counts.items())


def _render_skew(results: Results, suite: SuiteEntry) -> str:
    if suite["routing"] != "zipf":
        return ""

    def format_shares(shares: list[float]) -> str:
        return ", ".join(f"{100 * share:.1f}" for share in shares[:_SKEW_EXPERTS_SHOWN])

    rows = []
    for shape in suite["shapes"]:
        target, reached = results["skew"][shape]["target"], results["skew"][shape]["reached"]
        misplaced = sum(abs(a - b) for a, b in zip(target, reached, strict=True)) / 2
        rows.append([shape, format_shares(reached), format_shares(target), f"{misplaced:.1%}"])
    heading = ["Shape", "Busiest experts, % of rows", "Target", "Rows off the target"]
    return format_table(heading, rows)


def _render_kernels(cells: list[Cell]) -> str:
    rows = [
        [
            cell["shape"],
            str(cell["tokens"]),
            f"{run['bench']['median_us']:.1f}",
            f"{cell['floor_us']:.1f}",
            f"{run['check']['error']:.1e}" if run["check"]["passed"] else "wrong",
            " + ".join(f"{kernel['us']:.1f}" for kernel in run["kernels"]),
            run["forced"] or "",
        ]
        for cell in cells
        if OURS in cell["contenders"]
        for run in cell["contenders"][OURS].get("runs", [])
    ]
    heading = ["Shape", "Tokens", "µs", "Floor", "Error", "µs by kernel", "Forced"]
    return format_table(heading, rows) if rows else ""


def _compares_schedules(cells: list[Cell]) -> bool:
    outcomes = (outcome for cell in cells for outcome in cell["contenders"].values())
    return any(len(outcome.get("runs", [])) > 1 for outcome in outcomes)


def render(results: Results) -> str:
    software = ", ".join(f"{name} {version}" for name, version in results["software"].items())
    parts = [
        f"{results['device']}, {results['date']}, with {software}. Times are in µs. The floor "
        f"takes {results['read_gbps']:.0f} GB/s and {results['matmul_tflops']:.3g} TFLOPS, "
        "measured in the same run."
    ]
    if any(FORMATS[suite["format"]].gemm_bits == 8 for suite in results["suites"]):
        parts[0] += " GEMMs of 8 bits count as twice as fast."
    for suite in results["suites"]:
        cells, format = select_suite(results, suite), FORMATS[suite["format"]]
        own = OWN if any(PLAIN in cell["contenders"] for cell in cells) else (OURS,)
        contenders = [name for name in results["contenders"] if name in (*own, *format.peers)]
        parts += [f"### {suite['name']}", _render_skew(results, suite)]
        if contenders == [OURS] or _compares_schedules(cells):
            parts.append(_render_kernels(cells))
        if contenders != [OURS] or format != BF16:
            parts += [_render_times(results, format, contenders, cells), _render_summary(cells)]
        parts += [_render_baseline(results, format, cells), _render_problems(cells)]
    return "\n\n".join(part for part in parts if part) + "\n"
