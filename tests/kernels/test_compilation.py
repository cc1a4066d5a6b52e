import threading
from types import SimpleNamespace

import pytest

from swift_rl.kernels.compilation import after_each_compilation, compile_variants_together


@pytest.mark.slow
def test_each_compiled_variant_is_reported(tmp_path, monkeypatch):
    """Compiling for a GPU needs none."""
    import triton
    from triton.backends.compiler import GPUTarget

    from swift_rl.kernels.fused import _swiglu_forward

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.compilation, "listener", None)
    reports, signature = [], {"gate_up": "*bf16", "out": "*bf16", "width": "i32", "block": "constexpr"}
    after_each_compilation(lambda: reports.append(None))
    for block in (64, 128):
        source = triton.compiler.ASTSource(_swiglu_forward, signature, {"block": block})
        triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert len(reports) == 2


@pytest.mark.slow
def test_all_variants_are_compiled_before_the_first_is_timed(tmp_path, monkeypatch):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from swift_rl.kernels.fused import _swiglu_forward

    card = {"get_current_device": lambda: 0, "get_current_stream": int}
    card["get_current_target"] = lambda: GPUTarget("cuda", 90, 32)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(**card))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.compilation, "listener", None)
    compiled, timed = [], []
    after_each_compilation(lambda: compiled.append(threading.current_thread()))
    compile_variants_together()
    variants = [triton.Config({"block": block}) for block in (64, 100, 128)]  # The second does not compile.
    timing = {"do_bench": lambda *_, **__: timed.append(len(compiled)) or [len(timed)], "cache_results": False}
    tuned = triton.autotune(variants, ["width"], **timing)(triton.jit(_swiglu_forward.fn))
    for dtype in (torch.bfloat16, torch.float32):
        tuned.run(*torch.zeros(2, 64, dtype=dtype), 32, grid=(1, 1), warmup=True)
    assert timed == [2, 2, 2, 4, 4, 4]
    assert threading.main_thread() not in compiled
