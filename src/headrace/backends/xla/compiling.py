"""Compiling ahead of time. A compiled program refuses other shapes, so nothing can compile while serving."""

import logging
import shutil
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from headrace.host import cache_folder
from headrace.terminal import progress_bar

log = logging.getLogger(__name__)

_MOST_COMPILERS = 8


class Recipe(NamedTuple):
    function: Any  # of `jax.jit`
    arguments: tuple[Any, ...]  # their shapes and shardings
    is_float32: bool = False

    def trace(self) -> Any:
        # By default TPUs and GPUs round the inputs of a float32 product.
        with jax.default_matmul_precision("highest" if self.is_float32 else "default"):
            return self.function.trace(*self.arguments)


def keep_programs_on_disk() -> None:
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def compile_all(recipes: Sequence[Recipe], threads: int, options: dict[str, Any]) -> list[Any]:
    programs = []
    with (
        warnings.catch_warnings(record=True) as warned,
        progress_bar("Compiling programs", len(recipes)) as advance,
        ThreadPoolExecutor(min(threads, _MOST_COMPILERS)) as pool,
    ):
        for program in pool.map(lambda lowered: lowered.compile(options), (r.trace().lower() for r in recipes)):
            programs.append(program)
            advance(1)
    for message in {str(warning.message) for warning in warned}:
        log.warning("%s", message)
        if message.startswith("Error reading persistent compilation cache"):  # JAX never replaces a damaged entry
            shutil.rmtree(cache_folder() / "xla", ignore_errors=True)
    return programs
