// The CUDA entry points. This header does not depend on CUDA's headers.
#pragma once

#include <string>

#include "attention_loss_problem.h"
#include "matching_problem.h"
#include "nms_problem.h"
#include "span_problem.h"

namespace vgkern::cuda {

struct Stream {
  int device;
  uintptr_t handle;
};

// Launches an empty kernel and returns the error message, or an empty string on success.
std::string get_launch_error(Stream stream);

constexpr int64_t kMaxBlocks = 1024;            // the kernels use grid-stride loops for the remainder
constexpr int64_t kMaxSharedBytes = 46 * 1024;  // every GPU provides 48 KiB, part of which the reductions use
constexpr int64_t kMaxMatchingSize =
    2048;  // maximum number of queries or targets whose workspace fits in kMaxSharedBytes

void span_forward(const SpanProblem& problem, Stream stream);
void span_backward(const SpanProblem& problem, Stream stream);
void attention_loss_forward(const AttentionLossProblem& problem, Stream stream);
void attention_loss_backward(const AttentionLossProblem& problem, Stream stream);
void assign(const AssignProblem& problem, Stream stream);
void pair_spans(const PairingProblem& problem, Stream stream);
void set_loss_forward(const SetLossProblem& problem, Stream stream);
void set_loss_backward(const SetLossProblem& problem, Stream stream);
void nms(const NmsProblem& problem, Stream stream);

}  // namespace vgkern::cuda
