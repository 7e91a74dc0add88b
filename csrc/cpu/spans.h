// Span ops on the CPU. Each block of pairs is gathered into arrays of starts and ends, then processed in vectors.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "span_problem.h"

namespace vgkern::cpu {
namespace {

constexpr int64_t kPairsPerBlock = 256;
constexpr int64_t kPairsPerTask =
    32 * kPairsPerBlock;  // independent of the thread count, so that the sums are deterministic

// Gathers `count` values with `stride`. Common strides are constants, so that those loops vectorize.
template <class From, class To>
VGKERN_INLINE void gather(const From* __restrict source, int64_t stride, int64_t count, To* __restrict destination) {
  const auto copy = [&](int64_t step) __attribute__((always_inline)) {
    for (int64_t i = 0; i < count; ++i) destination[i] = source[i * step];
  };
  stride == 2 ? copy(2) : stride == 1 ? copy(1) : stride == 0 ? copy(0) : copy(stride);
}

template <class Scalar>
class SpanBlock {
 public:
  using Lanes = Vector<Scalar>;
  static constexpr int kWidth = kVectorBytes / sizeof(Scalar);

  SpanBlock(const SpanProblem& problem, int64_t first_pair, int64_t count, bool needs_grad_output)
      : formula_(problem.formula.to<Scalar>()) {
    const int inner_dim = problem.num_dims - 1;
    for (int64_t position = 0, run_length; position < count; position += run_length) {
      const auto offsets = problem.compute_offsets(first_pair + position);
      run_length =
          std::min(count - position, problem.shape[inner_dim] - (first_pair + position) % problem.shape[inner_dim]);
      for (int endpoint = 0; endpoint < 2; ++endpoint) {
        const TensorView &a = problem.first, &b = problem.second;
        gather(a.as<Scalar>() + offsets.first + endpoint * a.strides[inner_dim + 1], a.strides[inner_dim], run_length,
               first_[endpoint] + position);
        gather(b.as<Scalar>() + offsets.second + endpoint * b.strides[inner_dim + 1], b.strides[inner_dim], run_length,
               second_[endpoint] + position);
      }
      if (problem.valid)
        gather(problem.valid.as<uint8_t>() + offsets.valid, problem.valid.strides[inner_dim], run_length,
               valid_ + position);
      if (needs_grad_output) {
        const TensorView& result = problem.reduction.result;
        gather(result.as<Scalar>() + offsets.result, result.strides[inner_dim], run_length, grad_output_ + position);
      }
    }
    if (!problem.valid) std::fill_n(valid_, count, Scalar(1));
    for (int64_t i = count; i % kWidth != 0; ++i) {
      first_[0][i] = first_[1][i] = second_[0][i] = second_[1][i] = valid_[i] = grad_output_[i] = 0;
    }
  }

  VGKERN_INLINE SpanPair<Lanes, Scalar> load_pairs(int64_t offset) const {
    return {{load(first_[0] + offset), load(first_[1] + offset)},
            {load(second_[0] + offset), load(second_[1] + offset)},
            formula_};
  }
  VGKERN_INLINE Lanes load_grad_output(int64_t offset) const { return load(grad_output_ + offset); }
  VGKERN_INLINE Lanes mask_invalid(int64_t offset, Lanes lanes) const {
    return load(valid_ + offset) != 0 ? lanes : Lanes{};
  }

 private:
  const SpanFormula<Scalar> formula_;
  alignas(kVectorBytes) Scalar first_[2][kPairsPerBlock], second_[2][kPairsPerBlock], valid_[kPairsPerBlock],
      grad_output_[kPairsPerBlock];
};

template <class Scalar>
PartialSum compute_span_values(const SpanProblem& problem, Range pair_range) {
  using Block = SpanBlock<Scalar>;
  PartialSum partial_sum{};
  for (int64_t first = pair_range.first; first < pair_range.end; first += kPairsPerBlock) {
    const int64_t count = pair_range.get_block_at(first, kPairsPerBlock).size();
    const Block block(problem, first, count, false);
    Scalar values[kPairsPerBlock];
    typename Block::Lanes sums{}, counts{};
    for (int64_t offset = 0; offset < count; offset += Block::kWidth) {
      const auto value = block.mask_invalid(offset, block.load_pairs(offset).compute_value());
      store(values + offset, value);
      sums += value;
      counts += block.mask_invalid(offset, typename Block::Lanes{} + 1);
    }
    if (problem.reduction.mode == Reduction::none)
      std::copy_n(values, count, problem.reduction.result.as<Scalar>() + first);
    partial_sum.add({reduce_lane_sum<Scalar>(sums), reduce_lane_sum<Scalar>(counts)});
  }
  return partial_sum;
}

template <class Scalar, bool kFirstOperand>
VGKERN_INLINE void write_gradients(const SpanBlock<Scalar>& block, int64_t count, Scalar grad_scale,
                                   Scalar* grad_spans) {
  Scalar starts[kPairsPerBlock], ends[kPairsPerBlock];
  for (int64_t offset = 0; offset < count; offset += block.kWidth) {
    const auto pairs = block.load_pairs(offset);
    const auto grad_output = grad_scale * block.load_grad_output(offset);
    const auto gradient =
        kFirstOperand ? pairs.compute_grad_first(grad_output) : pairs.compute_grad_second(grad_output);
    store(starts + offset, block.mask_invalid(offset, gradient.start));
    store(ends + offset, block.mask_invalid(offset, gradient.end));
  }
  for (int64_t i = 0; i < count; ++i) {
    grad_spans[2 * i] = starts[i];
    grad_spans[2 * i + 1] = ends[i];
  }
}

template <class Scalar>
void compute_span_grads(const SpanProblem& problem, Range pair_range) {
  const Scalar grad_scale = problem.reduction.get_grad_scale<Scalar>(problem.count_pairs());
  for (int64_t first = pair_range.first; first < pair_range.end; first += kPairsPerBlock) {
    const int64_t count = pair_range.get_block_at(first, kPairsPerBlock).size();
    const SpanBlock<Scalar> block(problem, first, count, true);
    if (problem.grad_first)
      write_gradients<Scalar, true>(block, count, grad_scale, problem.grad_first.as<Scalar>() + 2 * first);
    if (problem.grad_second)
      write_gradients<Scalar, false>(block, count, grad_scale, problem.grad_second.as<Scalar>() + 2 * first);
  }
}

void span_forward(const SpanProblem& problem, int num_threads) {
  dispatch_scalar_type(problem.first.dtype, [&](auto zero) {
    using Scalar = decltype(zero);
    reduce_in_chunks<Scalar>(problem.reduction, problem.count_pairs(), kPairsPerTask, num_threads,
                             [&](Range pair_range) { return compute_span_values<Scalar>(problem, pair_range); });
  });
}

void span_backward(const SpanProblem& problem, int num_threads) {
  dispatch_scalar_type(problem.first.dtype, [&](auto zero) {
    for_each_chunk(problem.count_pairs(), kPairsPerTask, num_threads,
                   [&](Range pair_range) { compute_span_grads<decltype(zero)>(problem, pair_range); });
  });
}

}  // namespace
}  // namespace vgkern::cpu
