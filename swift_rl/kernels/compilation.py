"""Triton's own work. Tuning a delta net's kernels compiles hundreds of variants, all within the first pass."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

_MOST_THREADS = 16


def after_each_compilation(report: Callable[[], None]) -> None:
    from triton import knobs

    knobs.compilation.listener = lambda **_: report()


@cache
def compile_variants_together() -> None:
    """Triton's tuner compiles each variant just before it times it, on one core, for minutes in all."""
    from triton import AsyncCompileMode
    from triton.runtime import Autotuner

    time_variant = Autotuner._bench

    def compile_all_first(tuner: Any, *args: Any, config: Any, **options: Any) -> Any:
        if vars(tuner).get("compiled_for") != len(tuner.cache):  # Each tuning adds its winner there.
            tuner.compiled_for, threads = len(tuner.cache), min(len(os.sched_getaffinity(0)), _MOST_THREADS)
            # A variant that does not compile raises again when it is timed, where the tuner deals with it.
            with ThreadPoolExecutor(threads) as pool, AsyncCompileMode(pool, ignore_errors=True):
                for variant in tuner.prune_configs(options):
                    tuner.fn.run(*args, **options | variant.all_kwargs() | {"warmup": True})
        return time_variant(tuner, *args, config=config, **options)

    Autotuner._bench = compile_all_first
