// The CPU kernels are built once per instruction set and chosen at run time.
#pragma once

#include <string>
#include <vector>

#include "attention_loss_problem.h"
#include "attention_problem.h"
#include "matching_problem.h"
#include "nms_problem.h"
#include "pointwise_problem.h"
#include "span_problem.h"

namespace vgkern::cpu {

struct Kernels {
  const char* name;
  void (*attention_forward)(AttentionProblems, int num_threads);
  void (*attention_backward)(AttentionProblems, const AttentionGradients* grads, int num_threads);
  void (*attention_weights)(const AttentionProblem&, const AttentionWeights&, int num_threads);
  void (*activation_dropout)(const ActivationProblem&, int num_threads);
  void (*add_norm_forward)(const AddNormProblem&, int num_threads);
  void (*add_norm_backward)(const AddNormProblem&, int num_threads);
  void (*attention_loss_forward)(const AttentionLossProblem&, int num_threads);
  void (*attention_loss_backward)(const AttentionLossProblem&, int num_threads);
  void (*span_forward)(const SpanProblem&, int num_threads);
  void (*span_backward)(const SpanProblem&, int num_threads);
  void (*assign)(const AssignProblem&, int num_threads);
  void (*pair_spans)(const PairingProblem&, int num_threads);
  void (*set_loss_forward)(const SetLossProblem&, int num_threads);
  void (*set_loss_backward)(const SetLossProblem&, int num_threads);
  void (*nms)(const NmsProblem&, int num_threads);
};

// Returns the instruction sets that this processor supports, fastest first.
std::vector<std::string> get_instruction_sets();

void use_instruction_set(const std::string& name);

// Returns the kernels that use_instruction_set selected, by default the fastest.
const Kernels& get_active_kernels();

}  // namespace vgkern::cpu
