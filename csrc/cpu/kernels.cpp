// Compiled once per instruction set, named by VGKERN_ISA. The kernels in the included headers have internal linkage.
#include "cpu/attention/backward.h"
#include "cpu/attention/forward.h"
#include "cpu/attention/weights.h"
#include "cpu/attention_loss.h"
#include "cpu/instruction_sets.h"
#include "cpu/matching.h"
#include "cpu/nms.h"
#include "cpu/pointwise/activation.h"
#include "cpu/pointwise/add_norm.h"
#include "cpu/spans.h"

#define VGKERN_STRINGIFY(name) #name
#define VGKERN_EXPAND_AND_STRINGIFY(macro) VGKERN_STRINGIFY(macro)

namespace vgkern::cpu {

extern const Kernels VGKERN_ISA{VGKERN_EXPAND_AND_STRINGIFY(VGKERN_ISA),
                                attention_forward,
                                attention_backward,
                                attention_weights,
                                activation_dropout,
                                add_norm_forward,
                                add_norm_backward,
                                attention_loss_forward,
                                attention_loss_backward,
                                span_forward,
                                span_backward,
                                solve_assignments<AssignProblem>,
                                solve_assignments<PairingProblem>,
                                set_loss_forward,
                                set_loss_backward,
                                nms};

}  // namespace vgkern::cpu
