"""Compile the Triton kernels through their real launch path, for GPUs that need not be present.

    python -m tools.compile_check [--all] [--architectures 80 90]

Every kernel must compile and fit its architecture's shared memory and CUDA's grid limits. At the papers' shapes in
half precision, on sm_80 and sm_90, each must also use tensor cores and 16-byte loads, and must not spill.
"""

import argparse
import sys

import torch

from tools.force_gpu_dispatch import force_gpu_dispatch
from tools.kernel_cases import (
    LARGEST_CASES,
    MOMENT_DETR,
    ONE_PASS_CONFIGS,
    PAPER_CASES,
    POINTWISE_CASES,
    AttentionCase,
    PointwiseCase,
    generate_all_cases,
)
from tools.offline_driver import MATRIX_OPCODE, SHARED_MEMORY, MachineCode, OfflineDriver, disassemble
from vgkern.ops.attention.triton.configs import override_configs
from vgkern.ops.plans import clear_plan_cache

STRICT_ARCHITECTURES = (80, 90)
MAX_KERNEL_COUNT = 5  # forward and backward for short and for long keys, and a one-pass backward


def find_violations(code: MachineCode) -> list[str]:
    checks = {
        "no matrix instructions": not code.count(MATRIX_OPCODE),
        "no 16-byte loads": not code.count(r"LDG(STS)?\..*128"),
        "2-byte loads": code.count(r"LDG\..*16"),
        "spills": code.stack_bytes or code.count("LDL|STL"),
        "serialized matrix instructions": 0 < code.count("HGMMA") <= code.count(r"WARPGROUP\.DEPBAR"),
    }
    return [violation for violation, is_violated in checks.items() if is_violated]


def check_case(driver: OfflineDriver, case: AttentionCase | PointwiseCase) -> bool:
    """Compile `case`, print its resource usage, and return whether it passed."""
    driver.launches.clear()
    title = f"sm_{driver.architecture} {case}"
    try:
        case.run()
    except Exception as error:
        print(f"{title}: FAILED: {error}", flush=True)
        return False
    print(title)
    has_passed = len(driver.launches) == case.launch_count
    for launch in driver.launches:
        code = disassemble(launch.cubin)
        is_strict = case in PAPER_CASES and driver.architecture in STRICT_ARCHITECTURES
        usage = (
            f"{code.register_count} registers, {code.stack_bytes} B of stack, {launch.shared_bytes // 1024} KiB shared"
        )
        violations = find_violations(code) if is_strict else []
        print(f"  {launch.name}: {usage}" + "".join(f"; FAILED: {violation}" for violation in violations), flush=True)
        has_passed &= not violations
    return has_passed


def check_changing_sizes(driver: OfflineDriver) -> bool:
    """Check that 5 to 40 words compile few kernels, and that more than 65,535 heads launch."""
    driver.launches.clear()
    for word_count in range(5, 41):
        for seqlen in word_count, 129 + word_count:
            AttentionCase(seqlen, seqlen, batch_size=1 + word_count % 3).run()
    AttentionCase(2, 2, batch_size=8200).run()
    kernel_count = len({id(launch.cubin) for launch in driver.launches})
    has_passed = kernel_count <= MAX_KERNEL_COUNT
    print(f"sm_{driver.architecture} 5 to 40 words: {kernel_count} kernels" + ": FAILED" * (not has_passed))
    return has_passed


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.compile_check", description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="every dtype, head size and feature; takes minutes")
    parser.add_argument("--architectures", type=int, nargs="+", choices=SHARED_MEMORY, default=list(SHARED_MEMORY))
    arguments = parser.parse_args()
    cases: list[AttentionCase | PointwiseCase] = [*PAPER_CASES, MOMENT_DETR, *LARGEST_CASES, *POINTWISE_CASES]
    cases += generate_all_cases() if arguments.all else ()
    driver, results = OfflineDriver(), []
    for driver.architecture in arguments.architectures:
        clear_plan_cache()  # each architecture has its own configurations
        with force_gpu_dispatch():
            results += [*(check_case(driver, case) for case in cases), check_changing_sizes(driver)]
            if driver.architecture == 90:
                with override_configs(ONE_PASS_CONFIGS):
                    results.append(check_case(driver, AttentionCase(head_dim=32, head_dim_v=32, dtype=torch.float32)))
    print(f"{sum(results)} of {len(results)} checks passed")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
