"""vLLM's cache. vLLM points Inductor's variable at a folder in it, so moving Inductor's cache is not enough.

vLLM's configuration folder is never moved, because it holds the user's choice not to send usage statistics.
"""

import os

from ..._text import printable
from .. import paths
from ..cache import Cache


class Vllm(Cache):
    name = "vllm"
    variable = "VLLM_CACHE_ROOT"
    packages = ("vllm",)
    fragments = (".cache/vllm", "torch_compile_cache", "vllm/compilation/")
    needs_exec = True

    def default_folders(self) -> list[str]:
        # Unlike the other libraries, vLLM expands a ~ in this variable.
        base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME", "~/.cache"))
        if not base or paths.is_unexpanded(base):
            raise paths.NoUsablePath(f"its cache would go below {printable(repr(base))}")
        return [os.path.join(base, "vllm")]
