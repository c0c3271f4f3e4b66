"""A tool is a plain function. The model reads its name, its parameters and the first paragraph of its docstring.

hybridlink tool call to_metres '{"value": 3, "unit": "ft"}' --plugins.functions examples/unit_tool.py:to_metres
"""

METRES = {"km": 1000, "cm": 0.01, "mi": 1609.344, "yd": 0.9144, "ft": 0.3048, "in": 0.0254}


def to_metres(value: float, unit: str) -> str:
    """Converts a length to metres."""
    if unit not in METRES:
        raise ValueError(f"the units are {', '.join(METRES)}")  # The model reads this, and may try again.
    return f"{value * METRES[unit]:.10g}"
