"""Triton loads this package as its back end `cpu`, and vLLM as a platform plug-in."""


def platform() -> str:
    return f"{__name__}.asynchronous.AsynchronousCpu"
