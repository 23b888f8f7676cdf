"""Seeded damage to values and to files."""

ODD = [None, True, False, 0, 1, -1, 2, 7, 2**31, 2**63, 10**30, 10**400, 0.5, -0.0, 1e-300, 1e300]
ODD += [
    float("nan"),
    float("inf"),
    "",
    "a",
    "\x1b[2J",
    "\ud800",
    "a" * 999,
    [],
    [[]],
    [0],
    [None],
    ["a"],
    {},
    {"a": {}},
]


def mutated(value, rng):
    """A JSON value with one part replaced, removed, repeated or nudged."""
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        key, copy = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
        if rng.random() < 0.12:
            del copy[key]
        elif isinstance(value, list) and rng.random() < 0.1:
            copy.append(value[key])
        else:
            copy[key] = mutated(value[key], rng)
        return copy
    if type(value) is int and rng.random() < 0.5:
        return rng.choice([value + 1, value - 1, 2 * value, value // 2, value << 20])
    return rng.choice(ODD)


def scrambled(data, rng, within=None):
    """Bytes that are cut short, or that have a few changed, lost or repeated among their first `within`."""
    at, size = rng.randrange(min(within or len(data), len(data))), rng.choice([1, 1, 2, 4, 8])
    return rng.choice(
        [
            data[:at],
            data[:at] + data[at + size :],
            data[: at + size] + data[at:],
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            *(data[:at] + new + data[at + size :] for new in (rng.randbytes(size), b"\xff" * size, bytes(size))),
        ]
    )
