"""Count the attention kernels' inner-loop instructions per score in their sm_90 machine code. It needs no GPU.

    python -m tools.instruction_counts [--out FILE]

The case is ViGT's joint transformer: 161 tokens, with padding and dropout.
"""

import argparse
import itertools
import json
from pathlib import Path

import torch
import triton

from tools.force_gpu_dispatch import force_gpu_dispatch
from tools.kernel_cases import ONE_PASS_CONFIGS, AttentionCase
from tools.offline_driver import Launch, OfflineDriver, disassemble
from vgkern.ops.attention.triton import configs


def count_instructions_per_score(launch: Launch) -> list[float]:
    """Return the count for each inner loop: forward's, or backward's over queries and then over keys."""
    config, loops = launch.constants["CONFIG"], disassemble(launch.cubin).loops
    if config.precision == "fp16x3":
        loops = [loop for loop in loops if not any("TF32" in opcode for opcode in loop)]  # without the fallback
    tile_sizes = filter(None, [config.block_m * config.block_n, config.block_n * config.dq_block_n])
    return [round(len(loop) * 32 * launch.num_warps / size, 1) for size, loop in zip(tile_sizes, loops, strict=False)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.instruction_counts", description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the counts here as JSON")
    arguments = parser.parse_args()
    driver, rows = OfflineDriver(), []
    for dtype, head_dim in itertools.product((torch.float32, torch.bfloat16), (32, 64)):
        two_pass_configs = configs.select_configs(
            torch.device("cpu"), dtype, head_dim, configs.ALL_FEATURES, use_tuned=False
        )
        counts = {}
        for algorithm, config_pair in {"two passes": two_pass_configs, "one pass": ONE_PASS_CONFIGS}.items():
            driver.launches.clear()
            with force_gpu_dispatch(), configs.override_configs(config_pair):
                AttentionCase(head_dim=head_dim, head_dim_v=head_dim, dtype=dtype).run()
            counts[algorithm] = [count for launch in driver.launches for count in count_instructions_per_score(launch)]
        rows.append({"dtype": str(dtype).removeprefix("torch."), "head_dim": head_dim, "counts": counts})
        print(rows[-1], flush=True)
    if arguments.out:
        arguments.out.write_text(json.dumps({"triton": triton.__version__, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
