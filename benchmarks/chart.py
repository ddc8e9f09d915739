"""The main rows of the table as a picture."""

from matplotlib.figure import Figure

from benchmarks.workers import PEER, Cell

# Each panel's operation, and the recipe that JAX users would write for it.
_PANELS = {
    "`sample`": "JAX: `categorical`",
    "`sample`, top-p": "JAX: top-p by sorting",
    "`sample`, top-k then top-p": "JAX: `lax.top_k` then top-p",
}
_ONE_READ = "`jnp.argmax` (one read)"
NAMES = (_ONE_READ, *(name for panel in _PANELS.items() for name in panel))


def draw(figure: Figure, times: dict[Cell, float], hardware: str) -> None:
    """Time against batch size, on logarithmic axes."""
    ordered = sorted(times.items(), key=lambda item: item[0].size)
    figure.set_size_inches(10, 3.4)
    figure.set_layout_engine("constrained")
    for axes, (name, recipe) in zip(
        figure.subplots(1, 3, sharey=True), _PANELS.items(), strict=True
    ):
        lines = {
            "JAX recipe": (recipe, None),
            PEER: (name, PEER),
            "jaxdecode, Triton": (name, "triton"),
        }
        lines |= {"jaxdecode": (name, None), "one read (argmax)": (_ONE_READ, None)}
        for (label, line), colour in zip(
            lines.items(), ("C3", "C1", "C9", "C0", "0.5"), strict=True
        ):
            if points := {cell.size: time for cell, time in ordered if cell[:2] == line}:
                axes.loglog(list(points), list(points.values()), "o-", color=colour, label=label)
                axes.set_xticks(list(points), list(map(str, points)))
        axes.set(title=name.replace("`", ""), xlabel="batch")
        axes.tick_params(which="minor", bottom=False)
    figure.axes[0].set_ylabel("microseconds per call")
    figure.axes[0].legend(frameon=False, fontsize="small")
    figure.suptitle(hardware, fontsize="medium")
