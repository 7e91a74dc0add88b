// Distributes the heads of one or two attention problems over the threads of a single parallel region.
#pragma once

#include <vector>

#include "attention_problem.h"
#include "cpu/attention/head.h"
#include "cpu/parallel.h"

namespace vgkern::cpu {
namespace {

struct WorkGrid {
  int64_t total_heads, num_splits;  // num_splits is per head
};

struct WorkTile {
  int64_t head, split_idx, num_splits;
  bool owns_next_head;  // this thread also processes head + 1, so it can prefetch that head
};

// Returns split `index` of `num_splits` of [0, length), with boundaries at multiples of `block_size`.
inline Range get_split_range(int64_t length, int64_t block_size, int64_t index, int64_t num_splits) {
  const int64_t num_blocks = ceil_div(length, block_size);
  return {std::min(length, num_blocks * index / num_splits * block_size),
          std::min(length, num_blocks * (index + 1) / num_splits * block_size)};
}

// Heads are split by queries only if there are too few heads to balance the load.
inline int64_t get_num_splits(int64_t total_heads, int64_t seqlen_q, int num_threads) {
  if (num_threads == 1 || total_heads == 0) return 1;
  return std::max<int64_t>(1, std::min(ceil_div(2 * num_threads, total_heads), ceil_div(seqlen_q, kQueryBlock)));
}

// make_grid(problem, num_threads) returns a WorkGrid. Each thread calls make_pass(problem_index) once per problem, and
// then visit(pass, work) for each of its WorkTiles. A task is a range of consecutive WorkTiles.
template <class MakeGrid, class MakePass, class Visit>
void for_each_work_tile(AttentionProblems problems, int num_threads, const MakeGrid& make_grid,
                        const MakePass& make_pass, const Visit& visit) {
  double num_multiplications = 0;
  for (const AttentionProblem& p : problems) {
    num_multiplications +=
        double(p.batch_size) * p.num_heads * round_up(p.seqlen_q, kLanes) * p.seqlen_k * (p.head_dim + p.head_dim_v);
  }
  // Starting threads takes a few microseconds, which exceeds the gain for a small problem.
  if (num_multiplications < 2e5) num_threads = 1;

  std::vector<WorkGrid> grids;
  int64_t tasks_per_problem = 0;
  for (const AttentionProblem& problem : problems) {
    grids.push_back(make_grid(problem, num_threads));
    tasks_per_problem = std::max(
        tasks_per_problem, std::min<int64_t>(grids.back().total_heads * grids.back().num_splits, 8 * num_threads));
  }
  run_workers(tasks_per_problem * problems.count, num_threads, [&](TaskQueue& queue) {
    [[maybe_unused]] const FlushToZeroGuard flush_to_zero;
    int64_t task;
    for (bool has_task = queue.pop_task(task); has_task;) {
      const int64_t index = task / tasks_per_problem, num_splits = grids[index].num_splits;
      auto pass = make_pass(index);
      for (; has_task && task / tasks_per_problem == index; has_task = queue.pop_task(task)) {
        const Range tile_range =
            get_split_range(grids[index].total_heads * num_splits, 1, task % tasks_per_problem, tasks_per_problem);
        for (int64_t tile = tile_range.first; tile < tile_range.end; ++tile) {
          visit(pass, WorkTile{tile / num_splits, tile % num_splits, num_splits,
                               num_splits == 1 && tile + 1 < tile_range.end});
        }
      }
    }
  });
}

}  // namespace
}  // namespace vgkern::cpu
