"""`import gpuguard.auto` is `gpuguard.install()` as a single import."""

from . import install as _install

_install()
