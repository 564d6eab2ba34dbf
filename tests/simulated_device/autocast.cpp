// Gives the simulated device CUDA's autocast lists, which differ from the CPU's.
#include <ATen/autocast_mode.h>

namespace at::autocast {

// An op that is on no list runs in the dtypes that it is given.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

#define IN_LOWER_PRECISION(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define IN_FLOAT32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define WITH_FLOAT32_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define IN_WIDEST_DTYPE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)

// torch's macros expect the library to be called `m`.
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  AT_FORALL_LOWER_PRECISION_FP(IN_LOWER_PRECISION)
  AT_FORALL_FP32(IN_FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(WITH_FLOAT32_RESULT)
  AT_FORALL_PROMOTE(IN_WIDEST_DTYPE)
}

}  // namespace at::autocast
