"""Plug-ins with which vLLM's V2 runner and its asynchronous scheduler run on a CPU, slowly and unpatched.

V2's bookkeeping kernels are in Triton, whose interpreter runs them anywhere. But vLLM's CPU build uses Triton only if
that has a back end named `cpu`, and its platform turns asynchronous scheduling off. Both libraries take plug-ins.
"""

import os

_ENTRY_POINTS = f"""
[triton.backends]
cpu = {__name__}

[vllm.platform_plugins]
asynchronous_cpu = {__name__}:platform
"""


def platform():
    return f"{__name__}.asynchronous.AsynchronousCpu"


def install(folder):
    """Declare the plug-ins in `folder`. Returns the environment of a process that is to find them."""
    info = folder / "plugins" / "interpreted_vllm-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: interpreted-vllm\nVersion: 1\n")
    (info / "entry_points.txt").write_text(_ENTRY_POINTS)
    path = os.pathsep.join(filter(None, [str(info.parent), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "TRITON_INTERPRET": "1"}
