// The same memory, seen as a CPU tensor or as a tensor on the device.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime.h"

namespace simulated {

using at::Tensor;
using c10::DispatchKey;
using c10::Storage;

void refuse_this_kind_of_tensor() {
  C10_THROW_ERROR(
      NotImplementedError, "The simulated device has no sparse, nested or quantized tensors.");
}

Tensor laid_out_like(const Tensor& model, Storage storage, DispatchKey backend) {
  c10::DispatchKeySet keys(backend);
  if (model._is_zerotensor()) {
    keys = keys.add(DispatchKey::ZeroTensor);
  }
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(
      model.sizes(), model.strides(), model.storage_offset());
  alias._set_conj(model.is_conj());
  alias._set_neg(model.is_neg());
  return alias;
}

// The memory of `storage` under another device's name. The pointer keeps `storage` alive.
c10::DataPtr borrow(const Storage& storage, Device device) {
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  return {storage.mutable_data(), new Storage(storage), release, device};
}

Tensor alias_on(Device device, const Tensor& tensor) {
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    refuse_this_kind_of_tensor();
  }
  Storage storage(
      Storage::use_byte_size_t(),
      tensor.storage().nbytes(),
      borrow(tensor.storage(), device),
      device.is_cpu() ? c10::GetCPUAllocator() : &allocator,
      /*resizable=*/true);
  return laid_out_like(
      tensor, std::move(storage), device.is_cpu() ? DispatchKey::CPU : DispatchKey::PrivateUse1);
}

Tensor on_host(const Tensor& tensor) {
  return tensor.is_cpu() ? tensor : alias_on(c10::kCPU, tensor);
}

// A kernel may resize the alias of an `out=` argument, and move it to new memory.
void follow_resize(const Tensor& original, const Tensor& alias) {
  if (alias.storage().data() != original.storage().data()) {
    original.storage().set_data_ptr_noswap(borrow(alias.storage(), original.device()));
    original.storage().set_nbytes(alias.storage().nbytes());
  }
  if (alias.sizes() != original.sizes() || alias.strides() != original.strides()) {
    original.unsafeGetTensorImpl()->set_sizes_and_strides(
        alias.sizes(), alias.strides(), alias.storage_offset());
  }
}

}  // namespace simulated
