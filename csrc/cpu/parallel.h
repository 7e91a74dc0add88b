// Thread-level parallelism. It uses the same OpenMP pool as torch, which avoids oversubscription.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <vector>

#include "reduction.h"

namespace vgkern::cpu {
namespace {

// Assigns each of `count` tasks to exactly one thread, in order.
class TaskQueue {
 public:
  explicit TaskQueue(int64_t count) : count_(count) {}

  bool pop_task(int64_t& task) { return (task = next_task_.fetch_add(1, std::memory_order_relaxed)) < count_; }

 private:
  const int64_t count_;
  std::atomic<int64_t> next_task_{0};
};

// Runs worker(queue) on every thread. Results must not depend on which thread runs a task.
template <class Worker>
void run_workers(int64_t num_tasks, int num_threads, const Worker& worker) {
  TaskQueue queue(num_tasks);
  if (num_threads == 1 || num_tasks <= 1) return worker(queue);
  std::exception_ptr exception;
#pragma omp parallel num_threads(num_threads)
  try {
    worker(queue);
  } catch (...) {
#pragma omp critical(vgkern_failure)
    exception = std::current_exception();
  }
  if (exception) std::rethrow_exception(exception);
}

// Calls visit(range) for each chunk of `chunk_size` rows in [0, count).
template <class Visit>
void for_each_chunk(int64_t count, int64_t chunk_size, int num_threads, const Visit& visit) {
  run_workers(ceil_div(count, chunk_size), num_threads, [&](TaskQueue& queue) {
    for (int64_t task; queue.pop_task(task);) visit(Range{0, count}.get_block_at(task * chunk_size, chunk_size));
  });
}

// Stores the reduction of the PartialSums that visit(range) returns, added in chunk order.
template <class Scalar, class Visit>
void reduce_in_chunks(const Reduction& reduction, int64_t count, int64_t chunk_size, int num_threads,
                      const Visit& visit) {
  std::vector<PartialSum> partial_sums(ceil_div(count, chunk_size));
  for_each_chunk(count, chunk_size, num_threads,
                 [&](Range row_range) { partial_sums[row_range.first / chunk_size] = visit(row_range); });
  PartialSum result{};
  for (const PartialSum& partial_sum : partial_sums) result.add(partial_sum);
  if (reduction.mode != Reduction::none) reduction.store_result<Scalar>(result);
}

}  // namespace
}  // namespace vgkern::cpu
