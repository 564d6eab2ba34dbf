// Every op of the simulated device runs the CPU's kernel, on aliases of its arguments.
//
// The headers beside this file hold definitions, and only this file includes them: parsing
// torch's headers is most of the build, and this way it is done once.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include <set>

#include "aliases.h"

namespace simulated {

using c10::IValue;
using c10::OperatorHandle;
using c10::ScalarType;
using std::optional;
using torch::jit::Stack;
using Names = std::set<std::string>;

// These change only a tensor's sizes and strides, and the CPU's kernels do that for any device.
const Names kMetadataOps = {
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
    "set_", "resize_", "is_set_to"};

// The host needs a value from the device for these, if only to know the size of the result.
const Names kWaitingOps = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique", "_unique2",
    "unique_dim", "unique_consecutive", "unique_dim_consecutive"};

// CUDA takes indices and lengths from the CPU. Elsewhere, only a CPU scalar may join in.
const Names kOpsThatTakeCpuTensors = {
    "index", "index_put_", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward",
    "_pack_padded_sequence"};

// What the CPU raises for these inputs is an assert inside the kernel on CUDA.
const Names kDeviceAsserts = {"between 0 and 1", "probability tensor"};

// A CPU kernel calls further ops, which are its own business and must not reach autograd or a mode.
const auto kAboveKernels = c10::autograd_dispatch_keyset_with_ADInplaceOrView |
    c10::autocast_dispatch_keyset | c10::python_ks;

std::string short_name(const c10::OperatorName& op) {
  return op.name.substr(std::strlen("aten::"));
}

bool is_foreach(const std::string& name) {
  return name.starts_with("_foreach_");
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  }
  if (value.isTensorList() || value.isOptionalTensorList()) {
    auto changed = value.toList().copy();
    for (size_t i = 0; i < changed.size(); i++) {
      changed.set(i, map_tensors(changed.get(i), change));
    }
    return changed;
  }
  return value;
}

// One call of an op: its arguments go to the host, and its results come back.
class Call {
 public:
  explicit Call(std::string name) : name_(std::move(name)) {}

  Device device() const { return device_.value_or(current_device()); }

  IValue to_host(const IValue& argument) {
    if (argument.isDevice() && argument.toDevice().type() == kSimulated) {
      device_ = with_index(argument.toDevice());
      return Device(c10::kCPU);
    }
    return map_tensors(argument, [&](const Tensor& tensor) {
      if (tensor.device().type() != kSimulated) {
        expect_one_device(tensor.dim() == 0 || kOpsThatTakeCpuTensors.contains(name_));
        return tensor;
      }
      expect_one_device(!device_ || *device_ == tensor.device());
      device_ = tensor.device();
      if (argument.isList()) {
        listed_dtypes_.insert(tensor.scalar_type());
      }
      return alias_of(tensor);
    });
  }

  // An argument that is returned, as by an in-place op, has to come back as the same tensor.
  IValue to_device(const IValue& returned) const {
    return map_tensors(returned, [&](const Tensor& tensor) {
      for (const auto& [original, alias] : aliases_) {
        if (alias.is_same(tensor)) {
          return original;
        }
      }
      refuse_missing_dtype(tensor.scalar_type());
      Tensor result = alias_on(device(), tensor);
      count_allocation(result.nbytes());
      return result;
    });
  }

  void follow_resizes() const {
    for (const auto& [original, alias] : aliases_) {
      follow_resize(original, alias);
    }
  }

  // Counts what the call would cost on CUDA.
  void count() const {
    bool indexes_by_mask = name_ == "index" && listed_dtypes_.count(c10::kBool);
    bool mixes_dtypes = !listed_dtypes_.empty() &&
        *listed_dtypes_.begin() != *listed_dtypes_.rbegin();
    bool goes_one_by_one = mixes_dtypes && (name_ == "cat" || name_ == "_foreach_norm");
    if (kWaitingOps.contains(name_) || indexes_by_mask) {
      count_wait(name_);
    } else {
      count_launches(name_, goes_one_by_one ? listed_dtypes_.size() : 1);
    }
  }

 private:
  void expect_one_device(bool holds) const {
    TORCH_CHECK(
        holds || is_foreach(name_), "Expected all tensors to be on the same device, in ", name_);
  }

  // A tensor that is given twice gets one alias, since kernels compare their arguments.
  Tensor alias_of(const Tensor& tensor) {
    for (const auto& [original, alias] : aliases_) {
      if (original.is_same(tensor)) {
        return alias;
      }
    }
    return aliases_.emplace_back(tensor, on_host(tensor)).second;
  }

  std::string name_;
  optional<Device> device_;
  std::vector<std::pair<Tensor, Tensor>> aliases_;
  std::multiset<ScalarType> listed_dtypes_;  // CUDA's kernels for whole lists need a single dtype.
};

void call_cpu_kernel(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

void compute(const OperatorHandle& op, Stack* stack, Device device) {
  c10::impl::ExcludeDispatchKeyGuard unseen(kAboveKernels);
  optional<DrawingFrom> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    drawing.emplace(device);
  }
  try {
    call_cpu_kernel(op, stack);
  } catch (const c10::Error& error) {
    for (const std::string& words : kDeviceAsserts) {
      assert_tripped |= sticky_asserts && error.msg().find(words) != std::string::npos;
    }
    refuse_after_an_assert();
    throw;
  }
}

void run_on_host(const OperatorHandle& op, Stack* stack) {
  refuse_after_an_assert();
  Call call(short_name(op.operator_name()));
  for (auto at = stack->end() - op.schema().arguments().size(); at != stack->end(); ++at) {
    *at = call.to_host(*at);
  }
  call.count();
  compute(op, stack, call.device());
  call.follow_resizes();
  for (auto at = stack->end() - op.schema().returns().size(); at != stack->end(); ++at) {
    *at = call.to_device(*at);
  }
}

Tensor empty(
    c10::IntArrayRef sizes,
    optional<ScalarType> dtype,
    optional<c10::Layout>,
    optional<Device> device,
    optional<bool> /*pinned*/,
    optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard on(device);
  refuse_missing_dtype(c10::dtype_or_default(dtype));
  return at::detail::empty_generic(
      sizes, &allocator, c10::DispatchKeySet(DispatchKey::PrivateUse1),
      c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides,
    optional<ScalarType> dtype,
    optional<c10::Layout>,
    optional<Device> device,
    optional<bool> /*pinned*/) {
  c10::OptionalDeviceGuard on(device);
  refuse_missing_dtype(c10::dtype_or_default(dtype));
  return at::detail::empty_strided_generic(
      sizes, strides, &allocator, c10::DispatchKeySet(DispatchKey::PrivateUse1),
      c10::dtype_or_default(dtype));
}

// On CUDA, a blocking copy from or to the CPU waits for the stream, in either direction.
Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  refuse_after_an_assert();
  if (source.is_cpu() == target.is_cpu() || non_blocking) {
    count_launches("copy");
  } else {
    count_wait(source.is_cpu() ? "copy_to_device" : "copy_to_host");
  }
  c10::impl::ExcludeDispatchKeyGuard unseen(kAboveKernels);
  on_host(target).copy_(on_host(source));
  return target;
}

// Attention is one fused kernel wherever the CPU's can do the job, as it would be on CUDA.
int64_t choose_attention(
    const Tensor& query,
    const Tensor& /*key*/,
    const Tensor& /*value*/,
    const optional<Tensor>& mask,
    double dropout,
    bool /*is_causal*/,
    optional<double> /*scale*/,
    bool /*enable_gqa*/) {
  constexpr int64_t kMath = 0, kFlash = 1;
  bool trains_mask = mask && mask->requires_grad();
  return dropout == 0 && query.dim() == 4 && query.stride(-1) == 1 && !trains_mask ? kFlash : kMath;
}

// Other ops reach the device through torch's decompositions. Those of `foreach` would launch a
// kernel for each tensor, and those of convolution have no route to an unknown device.
bool needs_a_kernel(const OperatorHandle& op) {
  const auto& full = op.operator_name();
  std::string name = short_name(full);
  bool is_allocation = full.overload_name != "out" && (name == "empty" || name == "empty_strided");
  bool is_convolution =
      full.overload_name.empty() && (name == "convolution" || name == "convolution_backward");
  if (is_allocation || op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
    return false;
  }
  return op.hasKernelForDispatchKey(DispatchKey::CPU) || is_foreach(name) || is_convolution;
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Devices);

TORCH_LIBRARY(simulated_device, library) {
  library.def("use_generator", [](int64_t index, at::Generator generator) {
    generators[index] = std::move(generator);
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kSimulated, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && needs_a_kernel(*op)) {
      library.impl(
          c10::toString(name).c_str(),
          kMetadataOps.contains(short_name(name))
              ? torch::CppFunction::makeFromBoxedFunction<call_cpu_kernel>()
              : torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    }
  }
}

void refuse(const OperatorHandle&, Stack*) {
  refuse_this_kind_of_tensor();
}

// torch would make a compressed sparse tensor on any device, though no op could then read it.
TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, library) {
  for (auto name : {"sparse_compressed_tensor.comp_plain_value",
                    "sparse_compressed_tensor.comp_plain_value_size"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<refuse>());
  }
}

}  // namespace simulated
