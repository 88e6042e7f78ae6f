"""The race as a bar chart in SVG."""

from collections.abc import Mapping

COLOURS = ("#0b7a5a", "#e0a33c", "#a0a7b0", "#4a78b5")
WIDTH, LEFT, TOP, BAR, GAP = 720, 44, 40, 7, 7


def bar_chart(seconds: Mapping[str, Mapping[str, float | None]]) -> str:
    """`seconds` has, for each engine, the time of each query; None where it refused."""
    queries = list(next(iter(seconds.values())))
    scale = (WIDTH - LEFT - 50) / max(time for times in seconds.values() for time in times.values() if time)
    row_height = len(seconds) * BAR + GAP
    height = TOP + len(queries) * row_height
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>']
    for place, (engine, times) in enumerate(seconds.items()):
        x, colour = LEFT + place * 165, COLOURS[place]
        parts.append(f'<rect x="{x}" y="12" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 18}" y="22" font-size="12">{engine}</text>')
        for row, query in enumerate(queries):
            y, time = TOP + row * row_height + place * BAR, times[query]
            width, label = (time * scale, f"{time:.1f} s") if time else (0, "refused")
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width:.1f}" height="{BAR - 1}" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + width + 4:.1f}" y="{y + BAR - 1}" font-size="7.5">{label}</text>')
    for row, query in enumerate(queries):
        parts.append(f'<text x="8" y="{TOP + row * row_height + 2 * BAR}" font-size="12">{query}</text>')
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif">'
    return "\n".join([frame, *parts, "</svg>\n"])
