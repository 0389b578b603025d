"""Damage as disks, pipes and editors do it, and numbers at the edges of their types."""

import re
import struct

INTEGERS = [*range(-2, 8), 127, 255, 256, 65535, 2**18, 10**6, 2**24, 2**28, 2**30, 2**31 - 1, -(2**31)]
FLOATS = [float("nan"), float("inf"), -float("inf"), 3e38, -1.0, 1e-40, 900.0, -900.0, 9e4]
PACKED = [struct.pack("<i", value) for value in INTEGERS] + [struct.pack("<f", value) for value in FLOATS]
SPELLED = [str(value).encode() for value in (*INTEGERS, *FLOATS, 2**63, 1e300, 0.5, "", "9" * 5000, "\u0663")]
INSERTS = [
    b" ",
    b"\n",
    b"\r\n",
    b"\0",
    b"\0B",
    b"\xff",
    b"[",
    b"]",
    b"(",
    b")",
    b",",
    b"=",
    b"-",
    b"(" * 3000,
]


def _place(data, rng, pattern):
    """The span of a random match, or of any byte if there is none."""
    at = rng.randrange(len(data) + 1)
    return rng.choice([match.span() for match in re.finditer(pattern, data)] or [(at, at + 1)])


def mutate_once(data, rng):
    start = rng.randrange(len(data) + 1)
    stop, new = start + rng.choice([1, 2, 4, 16, 200]), b""
    match rng.randrange(10):
        case 0:
            stop = len(data)
        case 1:
            pass  # delete
        case 2:
            stop, new = start + 1, bytes(byte ^ 1 << rng.randrange(8) for byte in data[start : start + 1])
        case 3:
            new = data[start:stop] * rng.choice([2, 3, 50])
        case 4:
            stop, new = start, rng.choice(INSERTS)
        case 5:  # a size-prefixed number, or a small bare one
            start, stop = _place(data, rng, rb"(?s)(?<=\x04)....|[^\0]\0\0\0")
            new = rng.choice(PACKED)
        case 6:
            stop, new = start + 4, rng.choice(PACKED)
        case 7 | 8:  # a decimal, preferably a whole one, which is more often a size
            start, stop = _place(data, rng, rng.choice([rb"(?<![\w.])-?\d+(?![\w.])", rb"-?\d[\d.]*"]))
            new = rng.choice(SPELLED)
        case 9:
            start, stop = _place(data, rng, rb"[\w<>/-]{2,}")
            new = data[slice(*_place(data, rng, rb"[\w<>/-]{2,}"))]
    return data[:start] + new + data[stop:]


def mutate(data, rng):
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        data = mutate_once(data, rng)
    return data
