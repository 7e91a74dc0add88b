"""Generated attention variants are fused unless a step is unsupported, and keep their outputs and gradients."""

import os

import pytest

from python_tests.utils.attention_variants import UNSUPPORTED_STEPS, generate_source, load_function, make_inputs
from python_tests.utils.compilation import assert_rewrite_preserves, assert_same_results, compile_with_rewrite

SEED_COUNT = int(os.environ.get("VGKERN_VARIANT_SEEDS", 40))


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_variant_is_fused(seed):
    source = generate_source(seed)
    print(source)
    backend = assert_rewrite_preserves(load_function(source), *make_inputs(seqlen_q=5 + seed % 2), fullgraph=True)
    assert backend.get_reasons() == [None]
    if "unused" in source:
        assert "weights = 'none'" in backend.get_code()


@pytest.mark.parametrize("seed", range(max(1, SEED_COUNT // 40)))
@pytest.mark.parametrize("unsupported_step", UNSUPPORTED_STEPS)
def test_unsupported_step_is_not_fused(unsupported_step, seed):
    source = generate_source(f"{unsupported_step} {seed}", unsupported_step)
    print(source)
    backend = assert_rewrite_preserves(load_function(source), *make_inputs())
    (reason,) = backend.get_reasons()
    assert UNSUPPORTED_STEPS[unsupported_step][2] in reason


@pytest.mark.parametrize("seed", range(SEED_COUNT // 20))
def test_dynamic_shapes_compile_once(seed):
    source = generate_source(f"dynamic {seed}")
    print(source)
    function = load_function(source)
    compiled_function, backend = compile_with_rewrite(function, "aot_eager", dynamic=True)
    for shape in (3, 6, 7), (5, 9, 11), (6, 7, 13):
        assert_same_results(compiled_function, function, *make_inputs(*shape))
    assert backend.get_reasons() == [None]
