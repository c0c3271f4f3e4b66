"""The two back ends on unpatched vLLM. Only `plugin` and `weights` import vLLM as they load."""
