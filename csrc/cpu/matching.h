// Matching on the CPU. Each thread solves whole problems on a precomputed cost table, vectorized over the columns.
#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "math/set_loss.h"

namespace vgkern::cpu {
namespace {

constexpr int64_t kCostsPerTask = 32768;  // amortizes the cost of starting a thread

// Never shrinks `buffer`, so that consecutive problems rarely reallocate.
template <class T>
T* ensure_capacity(std::vector<T>& buffer, int64_t size) {
  if (int64_t(buffer.size()) < size) buffer.resize(size);
  return buffer.data();
}

template <class Scalar>
class LaneGroup {
 public:
  using Index = int64_t;  // has the width of double, so that one comparison mask selects both
  using Lanes = Vector<double>;
  using Indices = Vector<Index>;
  static constexpr int kWidth = kVectorBytes / sizeof(double);

  template <class Count, class Body>
  static VGKERN_INLINE void for_each_item(Count count, const Body& body) {
    for (Count item = 0; item < count; ++item) body(item);
  }

  template <class Body>
  static VGKERN_INLINE void for_each_vector(int num_columns, const Body& body) {
    for (int first_column = 0; first_column < num_columns; first_column += kWidth) body(first_column);
  }

  template <class T>
  static VGKERN_INLINE Vector<T> load(const T* source) {
    return cpu::load(source);
  }
  template <class T>
  static VGKERN_INLINE void store(T* destination, Vector<T> lanes) {
    cpu::store(destination, lanes);
  }

  static VGKERN_INLINE Indices get_column_indices(int first_column) { return get_lane_indices<Index>() + first_column; }
  static VGKERN_INLINE Candidate<double> reduce_best(Candidate<Lanes, Indices> lanes) {
    return reduce_lane_best<double, Index>(lanes);
  }
  static double reduce_sum(double value) { return value; }
  static bool is_leader() { return true; }
  static bool owns_column(int) { return true; }
  static void synchronize() {}

  struct Table {
    const Scalar* costs;
    int64_t stride;

    VGKERN_INLINE double get_cost(int row, int column) const { return costs[row * stride + column]; }
    VGKERN_INLINE Lanes load_costs(int row, int first_column) const {
      Vector<Scalar, kWidth * sizeof(Scalar)> values;
      std::memcpy(&values, costs + row * stride + first_column, sizeof values);
      return __builtin_convertvector(values, Lanes);
    }
  };

  template <class Cost>
  Table make_cost_table(int num_rows, int num_columns, const Cost& cost) {
    const int64_t stride = round_up(num_columns, kWidth);
    Scalar* costs = ensure_capacity(table_, num_rows * stride);
    for (int row = 0; row < num_rows; ++row) {
      std::fill_n(costs + (row + 1) * stride - kWidth, kWidth, Scalar(0));
      for (int column = 0; column < num_columns; ++column) costs[row * stride + column] = cost(row, column);
    }
    return {costs, stride};
  }

  // Precomputes the costs, vectorized over the queries, and returns the function cost(query, target).
  template <class IsValid>
  auto make_span_costs(const SampleSpans<Scalar>& spans, int num_queries, int num_targets, const IsValid& is_valid) {
    constexpr int kQueriesPerVector = kVectorBytes / sizeof(Scalar);
    const int64_t stride = round_up(num_queries, kQueriesPerVector);
    Scalar* starts = ensure_capacity(span_workspace_, (3 + int64_t(num_targets)) * stride);
    Scalar *ends = starts + stride, *probabilities = ends + stride, *costs = probabilities + stride;
    for (int query = 0; query < num_queries; ++query) {
      starts[query] = spans.get_span(query).start;
      ends[query] = spans.get_span(query).end;
      probabilities[query] = spans.get_class_softmax(query).get_probability(true);
    }
    for (int target = 0; target < num_targets; ++target) {
      if (!is_valid(target)) continue;
      const Span<Scalar> target_span = spans.get_target(target);
      const Span<Vector<Scalar>> broadcast_target{Vector<Scalar>{} + target_span.start,
                                                  Vector<Scalar>{} + target_span.end};
      for (int first_query = 0; first_query < num_queries; first_query += kQueriesPerVector) {
        const Span<Vector<Scalar>> predicted_spans{load(starts + first_query), load(ends + first_query)};
        store(costs + target * stride + first_query,
              spans.compute_cost(predicted_spans, load(probabilities + first_query), broadcast_target));
      }
    }
    return [=](int query, int64_t target) { return costs[target * stride + query]; };
  }

 private:
  std::vector<Scalar> table_, span_workspace_;
};

inline int64_t get_problems_per_task(int64_t costs_per_problem) {
  constexpr int64_t kOverhead = 64;  // per problem, in cost elements
  return ceil_div(kCostsPerTask, costs_per_problem + kOverhead);
}

template <class Problem>
void solve_assignments(const Problem& problem, int num_threads) {
  const MatchingSizes& sizes = problem.sizes;
  dispatch_scalar_type(problem.get_dtype(), [&](auto zero) {
    using Scalar = decltype(zero);
    using Solver = Assignment<LaneGroup<Scalar>>;
    const int64_t chunk_size = get_problems_per_task(sizes.num_queries * sizes.max_targets);
    run_workers(ceil_div(sizes.count_problems(), chunk_size), num_threads, [&](TaskQueue& queue) {
      LaneGroup<Scalar> group;
      std::vector<char> workspace(Solver::get_workspace_bytes(sizes.num_queries, sizes.max_targets));
      Solver assignment(group, workspace.data(), sizes.num_queries, sizes.max_targets);
      for (int64_t task; queue.pop_task(task);) {
        const Range range = Range{0, sizes.count_problems()}.get_block_at(task * chunk_size, chunk_size);
        for (int64_t index = range.first; index < range.end; ++index)
          solve_problem<Scalar>(problem, index, group, assignment);
      }
    });
  });
}

void set_loss_forward(const SetLossProblem& problem, int num_threads) {
  solve_assignments(problem, num_threads);
  dispatch_scalar_type(problem.get_dtype(), [&](auto zero) {
    using Scalar = decltype(zero);
    for (int64_t layer = 0; layer < problem.sizes.num_layers; ++layer)
      finalize_layer_losses<Scalar, LaneGroup<Scalar>>(problem, layer);
  });
}

void set_loss_backward(const SetLossProblem& problem, int num_threads) {
  constexpr int64_t kCostsPerQuery = 4;
  const int64_t chunk_size = get_problems_per_task(kCostsPerQuery * problem.sizes.num_queries);
  dispatch_scalar_type(problem.get_dtype(), [&](auto zero) {
    for_each_chunk(problem.sizes.count_problems(), chunk_size, num_threads, [&](Range range) {
      for (int64_t index = range.first; index < range.end; ++index) {
        const SetGradients<decltype(zero)> gradients(problem, index);
        for (int query = 0; query < problem.sizes.num_queries; ++query) gradients.write_query_grads(query);
      }
    });
  });
}

}  // namespace
}  // namespace vgkern::cpu
