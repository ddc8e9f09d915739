"""A picture of a tree."""

_COLUMN, _ROW, _RADIUS = 70, 28, 11


def svg(choices: list[list[int]]) -> str:
    """The root on the left, each leaf on a line of its own, and each node's rank inside it."""
    nodes = sorted([(), *map(tuple, choices)])
    inner = {node[:-1] for node in nodes[1:]}
    centres, line = {}, 0
    for node in nodes:  # Depth first, so a node lies level with its first leaf.
        centres[node] = _COLUMN * len(node) + _ROW // 2, _ROW * line + _ROW // 2
        line += node not in inner
    edges, circles = "", ""
    for node, (x, y) in centres.items():
        left, top = centres[node[:-1]]
        middle = (left + x) // 2
        edges += f'<path d="M{left} {top}C{middle} {top} {middle} {y} {x} {y}"/>'
        circles += (
            f'<circle cx="{x}" cy="{y}" r="{_RADIUS}" fill="{"#cfe3f7" if node else "#35618f"}"/>'
            f'<text x="{x}" y="{y + 4}">{node[-1] if node else ""}</text>'
        )
    width = _COLUMN * max(map(len, nodes)) + _ROW
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_ROW * line}">'
        f'<g fill="none" stroke="#888">{edges}</g>'
        f'<g font-family="sans-serif" font-size="11" text-anchor="middle">{circles}</g></svg>'
    )
