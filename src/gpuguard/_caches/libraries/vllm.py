"""vLLM's cache. vLLM points Inductor's variable below it, whatever that was, so moving Inductor's is not enough.

Its configuration folder stays: that holds the user's choice not to be tracked.
"""

import os

from .. import paths as places
from ..cache import Cache


class Vllm(Cache):
    name, variable, packages = "vllm", "VLLM_CACHE_ROOT", ("vllm",)
    fragments = (".cache/vllm", "torch_compile_cache", "vllm/compilation/")
    needs_exec = True

    def defaults(self) -> list[str]:
        base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "~/.cache"))  # unlike the others, it expands ~
        if not base or places.is_unexpanded(base):
            raise places.Nowhere(f"its cache would go below {base!r}")
        return [os.path.join(base, "vllm")]
