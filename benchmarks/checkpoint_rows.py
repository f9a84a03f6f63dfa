"""How the checkpoint benchmarks show their ratios."""


def report(rows):
    """Print each (name, ratio, limit). Returns the exit status: 1 if any ratio is over its limit."""
    for name, ratio, limit in rows:
        print(f"{name}: {ratio:.3f} (limit {limit}) {'ok' if ratio <= limit else 'MISSED'}")
    return int(any(ratio > limit for _, ratio, limit in rows))
