// Matching on a GPU: one block per assignment problem, which is a single warp for up to 32 queries and targets. The
// columns are distributed over the threads, with their state in shared memory. Costs are loaded or computed on demand.
#pragma once

#include "cuda/block.cuh"
#include "math/set_loss.h"

namespace vgkern::cuda {

struct ThreadGroup {
  using Index = int16_t;
  using Lanes = double;
  using Indices = int;
  static constexpr int kWidth = 1;

  // An item always maps to the same thread, so a thread can read back its own stores.
  template <class Count, class Body>
  static VGKERN_DEVICE void for_each_item(Count count, const Body& body) {
    for (Count item = threadIdx.x; item < count; item += blockDim.x) body(item);
  }

  template <class Body>
  static VGKERN_DEVICE void for_each_vector(int num_columns, const Body& body) {
    for_each_item(num_columns, body);
  }

  static VGKERN_DEVICE double load(const double* source) { return *source; }
  static VGKERN_DEVICE int load(const Index* source) { return *source; }
  static VGKERN_DEVICE void store(double* destination, double value) { *destination = value; }
  static VGKERN_DEVICE void store(Index* destination, int value) { *destination = Index(value); }

  static VGKERN_DEVICE int get_column_indices(int first) { return first; }
  static VGKERN_DEVICE Candidate<double> reduce_best(Candidate<double> local_value) {
    return block_reduce_best(local_value);
  }
  static VGKERN_DEVICE double reduce_sum(double local_value) {
    return blockDim.x == kWarpSize ? warp_reduce_sum(local_value) : block_reduce_sum(local_value);
  }
  static VGKERN_DEVICE bool is_leader() { return threadIdx.x == 0; }
  static VGKERN_DEVICE bool owns_column(int column) { return is_assigned_to_thread(column); }
  static VGKERN_DEVICE void synchronize() { __syncthreads(); }

  template <class Cost>
  struct Table {
    Cost get_cost;

    VGKERN_DEVICE double load_costs(int row, int column) const { return get_cost(row, column); }
  };

  template <class Cost>
  VGKERN_DEVICE Table<Cost> make_cost_table(int, int, const Cost& cost) const {
    return {cost};
  }

  template <class Scalar>
  struct SpanCosts {
    SampleSpans<Scalar> spans;

    VGKERN_DEVICE Scalar operator()(int query, int target) const {
      return spans.compute_cost(spans.get_span(query), spans.get_class_softmax(query).get_probability(true),
                                spans.get_target(target));
    }
  };

  template <class Scalar, class IsValid>
  VGKERN_DEVICE SpanCosts<Scalar> make_span_costs(const SampleSpans<Scalar>& spans, int, int, const IsValid&) const {
    return {spans};
  }
};

template <class Scalar, class Problem>
__global__ void matching_kernel(const Problem problem) {
  ThreadGroup group;
  Assignment<ThreadGroup> assignment(group, get_dynamic_shared_memory(), problem.sizes.num_queries,
                                     problem.sizes.max_targets);
  for (int64_t index = blockIdx.x; index < problem.sizes.count_problems(); index += gridDim.x)
    solve_problem<Scalar>(problem, index, group, assignment);
}

template <class Scalar>
__global__ void finalize_set_loss_kernel(const SetLossProblem problem) {
  for (int64_t layer = blockIdx.x; layer < problem.sizes.num_layers; layer += gridDim.x)
    finalize_layer_losses<Scalar, ThreadGroup>(problem, layer);
}

// One thread per query.
template <class Scalar>
__global__ void set_loss_backward_kernel(const SetLossProblem problem) {
  const int64_t num_queries = problem.sizes.num_queries, num_rows = problem.sizes.count_problems() * num_queries;
  for (int64_t row = get_global_thread_index(); row < num_rows; row += get_grid_thread_count())
    SetGradients<Scalar>(problem, row / num_queries).write_query_grads(int(row % num_queries));
}

}  // namespace vgkern::cuda
