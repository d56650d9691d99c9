"""Draws recorded loads and the planner's forecasts, as matplotlib figures."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moe_mlir._balancing import Balancer, find_config
from moe_mlir._layer import PathLike
from moe_mlir._library import MoeError
from moe_mlir._planning import forecast_best
from moe_mlir._recorded import list_layers, locate_loads, read_loads

try:
    from matplotlib.colors import LinearSegmentedColormap, TwoSlopeNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, MaxNLocator
except ImportError as error:
    raise ImportError("moe_mlir.charts needs matplotlib; install moe-mlir[charts]") from error

__all__ = ["draw_balance", "draw_loads", "draw_plans"]

_BEFORE, _AFTER = "Experts in order", "Balanced"
_COLOURS = {_BEFORE: "#dd6b20", _AFTER: "#2b6cb0"}
#: White is the mean. What lies below it stays pale, so that only hot cells catch the eye.
_HEAT = LinearSegmentedColormap.from_list(
    "heat", [(0, "#a9c8e4"), (0.5, "white"), (0.65, "#fdbe6e"), (0.82, "#e03b24"), (1, "#5c0011")]
)
_DPI = 150


def _divide_by_mean(loads: ArrayLike) -> NDArray[np.float64]:
    """Along each row. A layer that has had no tokens counts as even."""
    values = np.asarray(loads, np.float64)
    means = values.mean(axis=-1, keepdims=True)
    ratios: NDArray[np.float64] = np.divide(values, means, np.ones_like(values), where=means > 0)
    return ratios


def _make_figure(width_inches: float, num_layers: int) -> Figure:
    height_inches = float(np.clip(1.6 + 0.2 * num_layers, 3, 7))
    return Figure((width_inches, height_inches), _DPI, layout="constrained")


def _tick_integers(axis: Any) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 8, 10], min_n_ticks=1))


def _draw_heat(axes: Any, ratios: NDArray[np.float64], layers: list[int], norm: Any) -> Any:
    image = axes.imshow(ratios, cmap=_HEAT, norm=norm, aspect="auto", interpolation="nearest")
    _tick_integers(axes.xaxis)
    _tick_integers(axes.yaxis)
    # Dense layers have no row.
    names = dict(enumerate(map(str, layers)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda row, _: names.get(round(row), "")))
    return image


def _add_colour_bar(figure: Figure, image: Any, axes: Any, **style: Any) -> None:
    """Its halves have scales of their own, so each needs its own ticks."""
    low, high = image.norm.vmin, image.norm.vmax
    halves = [
        MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(*ends) for ends in ((low, 1), (1, high))
    ]
    ticks = [tick for tick in np.concatenate(halves) if low <= tick <= high]
    # A tick just beside the mean would be written over it.
    ticks = [1, *(tick for tick in ticks if abs(image.norm(tick) - 0.5) > 0.08)]
    figure.colorbar(image, ax=axes, ticks=sorted(set(ticks)), format="{x:g}", **style)


def draw_loads(folder: PathLike) -> Figure:
    """A heat map of layers by experts. Red is above the layer's mean load, and blue is below."""
    path = Path(folder)
    layers = list_layers(path)
    rows = [_divide_by_mean(read_loads(locate_loads(path, layer))) for layer in layers]
    # A layer with fewer experts than the others leaves grey cells.
    ratios = np.full((len(rows), max(map(len, rows))), np.nan)
    for padded, values in zip(ratios, rows, strict=True):
        padded[: len(values)] = values
    # A few extreme experts would leave all other hot ones pale.
    top = max(2.0, float(np.nanpercentile(ratios, 99.5, method="higher")))
    row, expert = np.unravel_index(np.nanargmax(ratios), ratios.shape)

    figure = _make_figure(float(np.clip(4 + ratios.shape[1] / 24, 7, 16)), len(layers))
    axes = figure.subplots()
    image = _draw_heat(axes, ratios, layers, TwoSlopeNorm(1, 0, top))
    axes.set(xlabel="Expert", ylabel="Layer", facecolor="0.6")
    axes.set_title(
        f"The hottest is expert {expert} of layer {layers[row]}, with "
        f"{ratios[row, expert]:.2f} times the mean"
    )
    extend = "max" if ratios[row, expert] > top else "neither"
    _add_colour_bar(figure, image, axes, label="Load / the layer's mean", extend=extend)
    return figure


def _draw_bars(loads: dict[str, NDArray[np.float64]]) -> Figure:
    ranks = np.arange(len(loads[_BEFORE]))
    figure = Figure((float(np.clip(4 + len(ranks) / 7, 7, 16)), 4), _DPI, layout="constrained")
    axes = figure.subplots()
    for offset, (name, values) in zip((-0.2, 0.2), loads.items(), strict=True):
        label = f"{name}: at most {_divide_by_mean(values).max():.2f} times the mean"
        axes.bar(ranks + offset, values, 0.4, color=_COLOURS[name], label=label)
    axes.axhline(loads[_BEFORE].mean(), color="black", linewidth=0.8, linestyle="--", label="Mean")
    axes.set(xlabel="Rank", ylabel="Load (choices)", xlim=(-0.6, len(ranks) - 0.4))
    _tick_integers(axes.xaxis)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    return figure


def _draw_maps(loads: dict[str, NDArray[np.float64]], layers: list[int]) -> Figure:
    """Both maps have one scale. The heaviest rank, beside them, sets a layer's time."""
    ratios = {name: _divide_by_mean(values) for name, values in loads.items()}
    both = np.stack(list(ratios.values()))
    norm = TwoSlopeNorm(1, min(0.9, both.min()), max(1.1, both.max()))
    figure = _make_figure(12, len(layers) + 7)
    *maps, heaviest = figure.subplots(1, 3, sharey=True, width_ratios=(3, 3, 2))
    for axes, (name, values) in zip(maps, ratios.items(), strict=True):
        image = _draw_heat(axes, values, layers, norm)
        axes.set(title=name, xlabel="Rank")
        most = values.max(axis=1)
        label = f"{name}: {most.mean():.2f} on average"
        heaviest.plot(
            most, range(len(layers)), "o", markersize=4, color=_COLOURS[name], label=label
        )
    maps[0].set(ylabel="Layer")
    heaviest.set(title="The heaviest rank", xlabel="Load / the layer's mean")
    heaviest.grid(color="0.9")
    figure.legend(loc="lower right", frameon=False)
    _add_colour_bar(
        figure, image, maps, label="Load / the layer's mean", location="bottom", aspect=50, pad=0.02
    )
    return figure


def draw_balance(
    folder: PathLike,
    model: PathLike,
    layer: int | None = None,
    *,
    ranks: int,
    spare_slots: int = 0,
    nodes: int = 1,
    families: "PathLike | None" = None,
    revision: str | None = None,
) -> Figure:
    """The ranks' loads before and after `moe-run --balance`, whose flags the keywords are.

    `model` is a checkpoint's folder, its `config.json` or its name on the Hub. One layer is drawn
    as bars, and several as heat maps of layers by ranks.
    """
    path = Path(folder)
    layers = list_layers(path)
    if layer is not None:
        if layer not in layers:
            raise MoeError(f"'{path}' has the loads of the layers {layers}, and not of {layer!r}")
        layers = [layer]
    balancer = Balancer(find_config(model, revision), ranks, spare_slots, nodes, families)
    pairs = np.array([balancer.compare(locate_loads(path, number), number) for number in layers])
    setting = f"ranks: {ranks}, spare slots: {spare_slots}, nodes: {nodes}"
    if len(layers) == 1:
        figure = _draw_bars({_BEFORE: pairs[0, 0], _AFTER: pairs[0, 1]})
        figure.suptitle(f"Load by rank in layer {layers[0]} ({setting})")
    else:
        figure = _draw_maps({_BEFORE: pairs[:, 0], _AFTER: pairs[:, 1]}, layers)
        figure.suptitle(f"Load by rank ({setting})")
    return figure


def draw_plans(
    model: PathLike, *flags: "PathLike", ranks: int, revision: str | None = None
) -> Figure:
    """Time against tokens for the best shardings. `flags` go to `moe-run --explain`."""
    curves = forecast_best(find_config(model, revision), ranks, flags)
    figure = Figure((10, 4), _DPI, layout="constrained")
    absolute, relative = figure.subplots(1, 2, sharex=True)
    least = np.min([curve.microseconds for curve in curves], axis=0)
    for curve in curves:
        absolute.plot(curve.tokens, curve.microseconds, ".-", label=curve.name)
        relative.plot(curve.tokens, curve.microseconds / least, ".-")
    absolute.set(yscale="log", ylabel="Modelled time (µs)")
    relative.set(ylabel="Time / the best plan's")
    for axes in (absolute, relative):
        axes.set_xscale("log", base=2)
        axes.set(xlabel="Tokens of a rank")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(color="0.9")
    absolute.legend(frameon=False)
    figure.suptitle(f"The busiest of {ranks} ranks")
    return figure
