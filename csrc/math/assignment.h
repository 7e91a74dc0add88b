// Linear assignment of queries to targets, by shortest augmenting paths (Jonker and Volgenant, 1987).
//
// The smaller side forms the rows, and each row is assigned a column. A Group distributes the columns over the lanes of
// a CPU vector or the threads of a CUDA block. Costs are only added and compared, so every Group finds the same
// matching.
#pragma once

#include "math/candidate.h"

namespace vgkern {

// Replaces non-finite costs with a penalty that exceeds any sum of finite costs. NaN is treated as -inf, as in argmin,
// so that it is matched and propagates to the loss.
class FiniteCosts {
 public:
  VGKERN_INLINE FiniteCosts(double max_magnitude, int num_rows)
      : penalty_(4.0 * num_rows * (max_magnitude > 0 ? max_magnitude : 1)) {}

  template <class T>
  static VGKERN_INLINE T get_finite_magnitude(T cost) {
    const T magnitude = cost < 0.0 ? -cost : cost;
    return magnitude < kInfiniteCost ? magnitude : T{};
  }

  template <class T>
  VGKERN_INLINE T operator()(T cost) const {
    return cost >= kInfiniteCost ? T{} + penalty_ : cost > -kInfiniteCost ? cost : T{} - penalty_;
  }

 private:
  static constexpr double kInfiniteCost = 1e280;  // sums of penalties must not overflow
  double penalty_;
};

template <class Group>
class Assignment {
 public:
  using Index = typename Group::Index;

  // Returns the workspace size for problems of up to num_queries x num_targets.
  static VGKERN_INLINE int64_t get_workspace_bytes(int64_t num_queries, int64_t num_targets) {
    return get_capacity(num_queries, num_targets) * int64_t(2 * sizeof(double) + 3 * sizeof(Index));
  }

  VGKERN_DEVICE Assignment(Group& group, void* workspace, int64_t num_queries, int64_t max_targets)
      : group_(group), num_queries_(int(num_queries)) {
    const int64_t capacity = get_capacity(num_queries, max_targets);
    potential_ = static_cast<double*>(workspace);
    distance_ = potential_ + capacity;
    predecessor_ = reinterpret_cast<Index*>(distance_ + capacity);
    assigned_row_ = predecessor_ + capacity;
    valid_targets_ = assigned_row_ + capacity;
  }

  // Solves the problem given by is_valid(target) and cost(query, target). Returns the number of matched pairs.
  template <class IsValid, class Cost>
  VGKERN_DEVICE int solve(int num_targets, const IsValid& is_valid, const Cost& cost) {
    const int num_valid_targets = collect_valid_targets(num_targets, is_valid);
    const bool is_transposed = num_valid_targets > num_queries_;
    const int num_rows = is_transposed ? num_queries_ : num_valid_targets;
    num_columns_ = is_transposed ? num_valid_targets : num_queries_;
    const Index* valid_targets = valid_targets_;
    match_rows(num_rows, group_.make_cost_table(num_rows, num_columns_, [=](int row, int column) {
      return cost(is_transposed ? row : column, valid_targets[is_transposed ? column : row]);
    }));
    Group::for_each_item(num_columns_, [&](int column) {
      const int row = assigned_row_[column];
      if (!is_transposed) {
        predecessor_[column] = row < 0 ? -1 : valid_targets_[row];
      } else if (row >= 0) {
        predecessor_[row] = valid_targets_[column];
      }
    });
    Group::synchronize();
    return num_rows;
  }

  // Returns the target that solve() assigned to `query`, or -1.
  VGKERN_DEVICE int get_target(int query) const { return int(predecessor_[query]); }

 private:
  using Lanes = typename Group::Lanes;
  using Indices = typename Group::Indices;
  using NearestColumn = Candidate<double>;

  static VGKERN_INLINE int64_t get_capacity(int64_t num_queries, int64_t num_targets) {
    return round_up(num_queries > num_targets ? num_queries : num_targets, Group::kWidth);
  }

  template <class IsValid>
  VGKERN_DEVICE int collect_valid_targets(int num_targets, const IsValid& is_valid) {
    Group::synchronize();  // other threads may still be reading the previous solution
    Group::for_each_item(num_targets, [&](int target) { assigned_row_[target] = is_valid(target); });
    Group::synchronize();
    int count = 0;
    for (int target = 0; target < num_targets; ++target) {
      if (Group::is_leader()) valid_targets_[count] = Index(target);
      count += int(assigned_row_[target]);
    }
    Group::synchronize();
    return count;
  }

  template <class Table>
  VGKERN_DEVICE void match_rows(int num_rows, const Table& table) {
    Lanes max_magnitude{};
    Group::for_each_vector(num_columns_, [&](int first) {
      Group::store(potential_ + first, Lanes{});
      Group::store(assigned_row_ + first, Indices{} - 1);
      VGKERN_OVERLAP_LOADS
      for (int row = 0; row < num_rows; ++row) {
        const Lanes magnitude = FiniteCosts::get_finite_magnitude(table.load_costs(row, first));
        max_magnitude = magnitude > max_magnitude ? magnitude : max_magnitude;
      }
    });
    const FiniteCosts make_finite(-Group::reduce_best({-max_magnitude, Indices{}}).key, num_rows);
    Group::synchronize();
    for (int row = 0; row < num_rows; ++row) add_row(row, table, make_finite);
  }

  // Runs Dijkstra's search from `new_row` to the nearest free column. A visited column's distance is NaN, which fails
  // every comparison. Each iteration visits a new column, so the search terminates for any costs.
  template <class Table>
  VGKERN_DEVICE void add_row(int new_row, const Table& table, const FiniteCosts& make_finite) {
    Group::for_each_vector(num_columns_, [&](int first) {
      Group::store(distance_ + first,
                   Group::get_column_indices(first) < num_columns_ ? Lanes{} + INFINITY : Lanes{} + NAN);
      Group::store(predecessor_ + first, Indices{} - 1);
    });
    NearestColumn nearest_column = relax_row(table, make_finite, new_row, -1, 0);
    while (nearest_column.rank >= num_columns_) {
      const int column = nearest_column.rank - num_columns_, row = int(assigned_row_[column]);
      const double row_potential = make_finite(double(table.get_cost(row, column))) - potential_[column];
      Group::synchronize();
      if (Group::owns_column(column)) {
        potential_[column] += nearest_column.key;
        distance_[column] = NAN;
      }
      nearest_column = relax_row(table, make_finite, row, column, nearest_column.key - row_potential);
    }
    Group::for_each_vector(num_columns_, [&](int first) {
      const Lanes distance = Group::load(distance_ + first), potential = Group::load(potential_ + first);
      Group::store(potential_ + first, distance != distance ? potential - nearest_column.key : potential);
    });
    Group::synchronize();
    for (int column = nearest_column.rank, source_column; Group::is_leader() && column >= 0; column = source_column) {
      source_column = int(predecessor_[column]);
      assigned_row_[column] = source_column < 0 ? Index(new_row) : assigned_row_[source_column];
    }
    Group::synchronize();
  }

  // Relaxes the paths through `row`, which is assigned to `source_column`. An assigned column ranks after every free
  // column, so that ties end the search early.
  template <class Table>
  VGKERN_DEVICE NearestColumn relax_row(const Table& table, const FiniteCosts& make_finite, int row, int source_column,
                                        double offset) {
    Candidate<Lanes, Indices> nearest_column;
    // Local copies, so that the compiler can rule out aliasing with the stores.
    const int num_columns = num_columns_;
    const double* potential = potential_;
    const Index* assigned_row = assigned_row_;
    double* distances = distance_;
    Index* predecessor = predecessor_;
    Group::for_each_vector(num_columns, [&](int first) {
      const Lanes path_distance = make_finite(table.load_costs(row, first)) - Group::load(potential + first) + offset;
      const Lanes current_distance = Group::load(distances + first);
      const Lanes distance = path_distance < current_distance ? path_distance : current_distance;
      Group::store(predecessor + first,
                   path_distance < current_distance ? Indices{} + source_column : Group::load(predecessor + first));
      Group::store(distances + first, distance);
      const Indices column = Group::get_column_indices(first);
      nearest_column.keep_better({distance, Group::load(assigned_row + first) < 0 ? column : column + num_columns});
    });
    return Group::reduce_best(nearest_column);
  }

  Group& group_;
  int num_queries_, num_columns_ = 0;
  // Arrays with one element per column.
  double *potential_, *distance_;
  Index* predecessor_;  // predecessor column on the path, or -1; after solve(), the target of each query
  Index *assigned_row_, *valid_targets_;
};

}  // namespace vgkern
