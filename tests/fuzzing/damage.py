"""Seeded damage to bytes, and to the values of a JSON or YAML document."""

import copy
import gzip
import json

FRAGMENTS = [
    *(bytes([byte]) for byte in b"\0\xff\x80\"',;\t\n\r -.09e:[]{}&*!#|"),
    *(b"\xff" * 4, bytes(4), b"\x7f\xff\xff\xff", b"\xff\xfe", b"\xef\xbb\xbf", b"\x1f\x8b"),
    *(b"9" * 5000, b"0x" + b"f" * 5000, b"1e999", b"nan", b'sep="\n', b"\\ud800", b"\\u0000"),
    *(b"!!bool ", b"!!int ", b"!!float ", b"!!timestamp ", b"!!binary ", b"!!set ", b"? ", b"<<: "),
]
VALUES = [
    *(None, True, 0, -1, 1, 2, 0.5, 50.0, 2**31, 2**64, 10**400, 1e308, -1e308, float("nan")),
    *("", " ", "x", "1e-3", "1e999", "5ep", "1000000000000%", "9" * 5000 + "%", "default"),
    *("\0", "\ud800", "~no such user/x", "x" * 5000, ".", "/", "a." * 2000, "{}", "2026-01-01"),
    *([], [[]], [None], [1, "x"], [2**40], {}, {"": {}}, {"min": 1}, {1: 2, "x": 3}),
    *([{1: 2, "x": 3}], {"feasible_points": [{}]}, {"min": -1e308, "max": 1e308}),
]


def damaged_bytes(content, rng):
    """With one to three cuts, flipped bits, insertions, overwritten or repeated stretches."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 3])):
        # Often near the start, where the headers are.
        start = rng.randint(0, min(len(content), rng.choice([16, len(content), len(content)])))
        stop, fragment = start + rng.randint(1, 8), rng.choice(FRAGMENTS)
        match rng.randrange(7):
            case 0:
                del content[start:]
            case 1:
                del content[start:stop]
            case 2:
                content[start:start] = fragment
            case 3:
                content[start : start + len(fragment)] = fragment
            case 4:
                content[start:start] = content[start:stop]
            case _ if start < len(content):
                content[start] ^= 1 << rng.randrange(8)
    return bytes(content)


def damaged_file(content, rng):
    """Plain, gzipped after the damage, or damaged after gzipping."""
    match rng.randrange(4):
        case 0:
            return gzip.compress(damaged_bytes(content, rng), mtime=0)
        case 1:
            return damaged_bytes(gzip.compress(content, mtime=0), rng)
    return damaged_bytes(content, rng)


def damaged_values(document, rng):
    """With one value replaced, removed or given another key."""
    document = copy.deepcopy(document)
    parent, key = rng.choice(list(_places(document)))
    action, value = rng.randrange(8), rng.choice(VALUES)
    if action == 0:
        del parent[key]
    elif action == 1 and isinstance(parent, dict) and not isinstance(value, list | dict):
        parent[value] = parent.pop(key)
    else:
        parent[key] = value
    return document


def damage(path, rng):
    """Damages a file in place: its bytes, or in JSON often a value. Returns the new content."""
    content = path.read_bytes()
    if path.suffix == ".json" and rng.random() < 0.7:
        path.write_text(json.dumps(damaged_values(json.loads(content), rng)))
    else:
        path.write_bytes(damaged_bytes(content, rng))
    return path.read_bytes()


def damage_any_file(folder, rng):
    damage(rng.choice(sorted(path for path in folder.rglob("*") if path.is_file())), rng)


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])
