"""A reader must take or refuse a JSON value in which any one part is missing, empty or of another type."""

import copy

WRONG = ["", None, 0, True, "x", [], [[]], {}, {"a": 1}]


def damaged(value):
    """Yield copies of `value` that each differ from it in one place."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        without = copy.copy(value)
        del without[key]
        yield without
        for part in (*WRONG, *damaged(value[key])):
            changed = copy.copy(value)
            changed[key] = part
            yield changed
