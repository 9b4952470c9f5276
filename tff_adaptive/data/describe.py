"""Statistics and plots with which to check that data was read right."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive import files
from tff_adaptive.data import describe_text
from tff_adaptive.data.population import Clients, Population
from tff_adaptive.targets import Target

_SHEET_CLIENTS, _SHEET_EXAMPLES = 10, 14
_MOST_FEATURES, _MOST_NAMED_CLASSES, _MOST_LISTED = 12, 70, 20
_COLOUR = "#33689e"


def label_entropies(clients: Clients) -> np.ndarray:
    """Returns the entropy of each client's labels, in bits."""
    labels, classes = clients.y, int(clients.y.max()) + 1
    owners = np.repeat(np.arange(len(clients)), clients.sizes)
    if labels.ndim > 1:  # Next tokens, and 0 for padding.
        owners, labels = owners[labels.nonzero()[0]], labels[labels > 0]
    sizes = np.bincount(owners)
    pairs, counts = np.unique(owners * classes + labels, return_counts=True)
    shares = counts / sizes[pairs // classes]
    return np.bincount(pairs // classes, shares * np.log2(1 / shares), len(clients))


def printable(name: str, most: int = 24) -> str:
    """Returns a user's text cut short, and without characters that would steer a terminal."""
    name = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)
    return name if len(name) <= most else name[: most - 3] + "..."


def summary(population: Population) -> Iterator[str]:
    """Yields the lines of a report."""
    train, shape = population.train, population.input_shape
    if population.has_images:
        kind = {1: "grey", 3: "colour"}.get(shape[2], f"{shape[2]}-channel")
        yield f"Inputs: {kind} images, {shape[0]} high and {shape[1]} wide"
    elif population.vocabulary:
        yield from describe_text.input_lines(population)
    else:
        size = " by ".join(f"{side:,}" for side in shape)
        coded = list(population.categories)
        numbers = np.delete(train.x, coded, 1) if coded else train.x
        yield f"Inputs: {size} features{_range_of(numbers)}"
        yield from _column_lines(population)
    yield f"Clients: {len(train):,}{' (simulated)' * population.simulated_clients}"
    if population.predicts is not Target.NEXT_TOKEN:
        kind = {"regression": "Targets", "multilabel": "Labels"}.get(population.task, "Classes")
        yield f"{kind}: {population.num_classes:,}"
    yield ""
    yield f"{'split':<12}{'clients':>10}{'examples':>13}   examples per client: min, median, max"
    for name, clients in population.splits.items():
        sizes = clients.sizes
        spread = f"{sizes.min():,}, {np.median(sizes):,g}, {sizes.max():,}"
        yield f"{name:<12}{len(clients):>10,}{len(clients.y):>13,}   {spread}"
    if population.predicts is Target.NEXT_TOKEN:
        return

    if population.predicts is Target.NUMBERS:
        yield ""
        for name, values in zip(population.class_names, train.y.T.astype(float), strict=True):
            yield (
                f"{printable(name)}{_range_of(values)}, with mean {values.mean():g} and standard "
                f"deviation {values.std():g}"
            )
        return
    counts = _class_counts(population)
    each = [f"{printable(n)}: {c:,}" for n, c in zip(population.class_names, counts, strict=True)]
    more = len(each) - _MOST_NAMED_CLASSES
    yield ""
    yield "Training examples per class:"
    each = each[:_MOST_NAMED_CLASSES] + [f"and {more:,} more"] * (more > 0)
    width = max(map(len, each)) + 3
    for start in range(0, len(each), 96 // width):
        yield "  " + "".join(e.ljust(width) for e in each[start : start + 96 // width]).rstrip()

    if train.y.ndim > 1:
        return
    entropies, shares = label_entropies(train), counts[counts > 0] / counts.sum()
    yield ""
    yield (
        f"Label entropy per client, in bits: min {entropies.min():.2f}, median "
        f"{np.median(entropies):.2f}, mean {entropies.mean():.2f}, max {entropies.max():.2f}"
    )
    yield (
        f"All clients together have {(shares * np.log2(1 / shares)).sum():.2f}. The further "
        "below that a client is, the more its labels are skewed."
    )


def _range_of(values: np.ndarray) -> str:
    known = values[~np.isnan(values)] if np.isnan(values.min(initial=0)) else values
    return f", from {known.min():g} to {known.max():g}" if known.size else ""


def _column_lines(population: Population) -> Iterator[str]:
    """Yields a line for each of a table's columns that has categories or gaps."""
    if len(population.input_shape) == 1:
        gaps = np.isnan(population.train.x).mean(axis=0)
        special = sorted({*population.categories, *np.flatnonzero(gaps).tolist()})
        for i in special[:_MOST_NAMED_CLASSES]:
            names = population.categories.get(i)
            kind = "numbers" if names is None else f"{len(names):,} categories"
            name = population.feature_names[i] if population.feature_names else str(i + 1)
            yield f"  {printable(name)}: {kind}" + f", {100 * gaps[i]:.3g}% gaps" * bool(gaps[i])


def _class_counts(population: Population) -> np.ndarray:
    y = population.train.y
    if y.ndim > 1:
        return np.count_nonzero(y, axis=0)
    return np.bincount(y, minlength=population.num_classes)


def _label_text(population: Population, label: np.ndarray) -> str:
    if population.predicts is Target.NUMBERS:
        return ", ".join(f"{value:.5g}" for value in label)
    own = np.flatnonzero(label) if label.ndim else [label]
    return "|".join(population.class_names[i] for i in own)


def _cell_text(population: Population, column: int, value: float) -> str:
    names = population.categories.get(column)
    if np.isnan(value):
        return ""
    return f"{value:.5g}" if names is None else printable(names[int(value)], 12)


def client_lines(clients: Clients, *, every: bool) -> Iterator[str]:
    """Yields a table of the first clients' sizes and label entropies, or of every client's."""
    shown = len(clients) if every else min(len(clients), _MOST_LISTED)
    sizes, entropies = (
        clients.sizes,
        label_entropies(clients) if clients.y.dtype.kind == "i" else None,
    )
    names = [printable(name, 300) for name in clients.ids[:shown]]
    width = max(6, *map(len, names))
    yield f"{'client':<{width}}{'examples':>11}" + f"{'entropy':>9}" * (entropies is not None)
    for i, name in enumerate(names):
        entropy = "" if entropies is None else f"{entropies[i]:>9.2f}"
        yield f"{name:<{width}}{sizes[i]:>11,}{entropy}"
    if shown < len(clients):
        yield f"and {len(clients) - shown:,} more, which --all_clients lists"


def save_pictures(population: Population, folder: Path) -> list[Path]:
    """Saves histograms, and a contact sheet of images or a table's features, and returns where."""
    import matplotlib
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    draw = _contact_sheet if population.has_images else _table_sheet
    draw = describe_text.token_sheet if population.vocabulary else draw
    saved = []
    for name, drawing in (("contact_sheet.png", draw), ("histograms.png", _histograms)):
        # Names are the user's text: a dollar sign in one is not mathematics.
        with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = Figure(layout="constrained")
            drawing(figure, population)
            with files.replacing(folder / name) as temporary:
                figure.savefig(temporary, dpi=110)
        saved.append(folder / name)
    return saved


def _spread(count: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))


def _contact_sheet(figure: Any, population: Population) -> None:
    train = population.train
    rows = _spread(len(train), _SHEET_CLIENTS)
    columns = min(_SHEET_EXAMPLES, int(train.sizes[rows].max()))
    figure.set_size_inches(max(6, 1.8 + 0.75 * columns), 0.6 + 0.92 * len(rows))
    figure.suptitle("Training examples as the model gets them, one client to a row")
    axes = figure.add_subplot()
    height, width, channels = population.input_shape
    half_height, half_width = (0.45 * side / max(height, width) for side in (height, width))
    for row, index in enumerate(rows):
        x, y = train.examples(index)
        for column, (image, label) in enumerate(zip(x[:columns], y, strict=False)):
            left, top = column - half_width, 1.25 * row - half_height
            right, bottom = column + half_width, 1.25 * row + half_height
            shown = image if channels == 3 else image[..., 0]
            axes.imshow(shown, "gray", vmin=0, vmax=255, extent=(left, right, bottom, top))
            frame = [left, right, right, left, left], [top, top, bottom, bottom, top]
            axes.plot(*frame, color="0.75", linewidth=0.5)
            name = printable(_label_text(population, label), 10)
            axes.text(column, top - 0.03, name, ha="center", va="bottom", size=8, color=_COLOUR)
    axes.set(xlim=(-0.55, columns - 0.45), ylim=(1.25 * len(rows) - 0.7, -0.75), xticks=[])
    axes.set_yticks(1.25 * np.arange(len(rows)), [printable(train.ids[i]) for i in rows], size=8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _table_sheet(figure: Any, population: Population) -> None:
    train = population.train
    flat = train.x.reshape(len(train.y), -1)
    total = flat.shape[1]
    shown = min(total, _MOST_FEATURES)
    rows = _spread(len(train.y), 8)
    owners = np.searchsorted(train.offsets, rows, "right") - 1
    cells = [
        [
            printable(train.ids[owner], 16),
            printable(_label_text(population, train.y[row]), 16),
            *(_cell_text(population, i, flat[row, i]) for i in range(shown)),
        ]
        for row, owner in zip(rows, owners, strict=True)
    ]
    lines = -(-shown // 4)
    figure.set_size_inches(12, 2.8 + 2 * lines)
    figure.suptitle(f"Training examples as they were read ({shown} of {total:,} features)")
    grid = figure.add_gridspec(1 + lines, 4, height_ratios=[1.3] + [1] * lines)
    axes = figure.add_subplot(grid[0, :])
    axes.axis("off")
    names = population.feature_names or [f"feature {i + 1}" for i in range(shown)]
    heads = ["client", "label", *(printable(name, 12) for name in names[:shown])]
    table = axes.table(cells, colLabels=heads, loc="center")
    table.auto_set_font_size(False)
    table.set_fontsize(8)
    table.auto_set_column_width(range(len(heads)))
    x = flat[_spread(len(train.y), 100_000), :shown].astype(float)
    for i in range(shown):
        axes, values = figure.add_subplot(grid[1 + i // 4, i % 4]), x[~np.isnan(x[:, i]), i]
        if i in population.categories:
            counts = np.bincount(values.astype(int), minlength=len(population.categories[i]))
            top = np.argsort(-counts, kind="stable")[:_MOST_FEATURES]
            _bars(axes, [population.categories[i][n] for n in top], counts[top], heads[2 + i], 30)
        elif len(values):
            _histogram(axes, values, heads[2 + i], "examples")


def _histograms(figure: Any, population: Population) -> None:
    train = population.train
    figure.set_size_inches(12, 6.5)
    figure.suptitle("The training split")
    top = ["sizes", "entropy" if train.y.dtype.kind == "i" else "sizes"]
    axes = figure.subplot_mosaic(
        [top, ["labels", "labels"]][: 1 + (population.predicts is not Target.NEXT_TOKEN)]
    )
    _histogram(axes["sizes"], train.sizes, "examples per client", "clients")
    if "entropy" in axes:
        entropies = label_entropies(train)
        _histogram(axes["entropy"], entropies, "label entropy per client (bits)", "clients")
    if population.predicts is Target.NEXT_TOKEN:
        return
    if population.predicts is Target.NUMBERS:
        name = printable(population.class_names[0])
        _histogram(axes["labels"], train.y[:, 0].astype(float), name, "examples")
    else:
        _bars(axes["labels"], population.class_names, _class_counts(population), "class", 130)


def _bars(axes: Any, names: Sequence[str], counts: np.ndarray, what: str, room: int) -> None:
    """`room` is how many characters fit side by side."""
    if len(counts) <= _MOST_NAMED_CLASSES:
        names = [printable(name, 14) for name in names]
        axes.bar(range(len(counts)), counts, color=_COLOUR)
        crowded = max(map(len, names), default=0) * len(names) > room
        axes.set_xticks(range(len(counts)), names, rotation=90 * crowded)
    else:
        axes.stairs(counts, fill=True, color=_COLOUR)
    axes.set(xlabel=what, ylabel="examples")
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)


def _histogram(axes: Any, values: np.ndarray, what: str, counted: str) -> None:
    low, high = values.min(), values.max()
    if values.dtype.kind == "i":
        # Bins of whole numbers, so that none is empty or doubled by rounding.
        step = (high - low) // 40 + 1
        bins = np.arange(low - 0.5 - 2 * (high == low), high + step + 2 * (high == low), step)
        axes.xaxis.get_major_locator().set_params(integer=True)
    else:
        pad = max(0.5, abs(low) / 10) if np.isclose(low, high) else 0
        bins = np.linspace(low - pad, high + pad, 41)
    axes.hist(values, bins, color=_COLOUR)
    axes.set(xlabel=what, ylabel=counted)
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
