"""The cold times of `compare.py` as an SVG bar chart."""

BARS = [
    ("CuPy, cold", "Stock CuPy, first run"),
    ("CuPy with PCH, cold", "Stock CuPy with PCH, first run"),
    ("run, cold", "kcache run, first run"),
    ("run, after another", "kcache run, after another program"),
    ("run, new GPU", "kcache run, known for another GPU"),
    ("run --warm", "kcache run --warm"),
    ("warm", "kcache warm"),
    ("warm, kept", "kcache warm, headers kept"),
]
LEFT, LONGEST, ROW = 250, 400, 26


def bars(results):
    rows = [(label, results[name].wall) for name, label in BARS if name in results]
    scale = LONGEST / max(seconds for _, seconds in rows)
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    parts.append('<text x="10" y="22" font-weight="bold">Seconds from empty caches</text>')
    for number, (label, seconds) in enumerate(rows):
        y, length = 38 + number * ROW, round(seconds * scale)
        colour = "#1f6feb" if label.startswith("kcache") else "#9aa4af"
        parts.append(f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{label}</text>')
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="18" fill="{colour}"/>')
        parts.append(f'<text x="{LEFT + length + 6}" y="{y + 14}">{seconds:.1f}</text>')
    size = f'width="{LEFT + LONGEST + 50}" height="{44 + len(rows) * ROW}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
