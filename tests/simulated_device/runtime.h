// What torch asks of a backend besides kernels: memory, a current device, streams and generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>

#include "controls.h"

namespace simulated {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kSimulated = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kDeviceCount = 2;

thread_local DeviceIndex current_index = 0;

Device current_device() {
  return {kSimulated, current_index};
}

// "gpu" without an index means the current one.
Device with_index(Device device) {
  return device.has_index() ? device : current_device();
}

struct HostAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    count_allocation(bytes);
    void* memory = c10::alloc_cpu(bytes);
    if (memory && poison) {
      std::memset(memory, 0xFF, bytes);  // This is a NaN in every float dtype.
    }
    return {memory, memory, c10::free_cpu, current_device()};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};

HostAllocator allocator;

// Kernels finish before they return, so each device has one stream, and it is never busy.
// The autograd engine starts a thread for each device that `deviceCount` reports.
struct Devices : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSimulated; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return current_device(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }

  void uncheckedSetDevice(Device device) const noexcept override {
    current_index = with_index(device).index();
  }

  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, with_index(device));
  }

  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  bool queryStream(const Stream&) const override { return true; }

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }

  void synchronizeEvent(void*) const override { wait_for("event"); }
  void synchronizeStream(const Stream&) const override { wait_for("stream"); }
  void synchronizeDevice(DeviceIndex) const override { wait_for("device"); }

  static void wait_for(const char* what) {
    refuse_after_an_assert();
    count_wait(what);
  }
};

// One for each device. Python makes them and hands them over, so that it can seed and save them.
at::Generator generators[kDeviceCount];

// CPU kernels draw from the CPU's generator. While this object lives, that holds a device's state.
class DrawingFrom {
 public:
  explicit DrawingFrom(Device device) : lock_(one_at_a_time), own_(generators[device.index()]) {
    swap_states();
  }

  ~DrawingFrom() { swap_states(); }

 private:
  void swap_states() {
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    at::Tensor cpu_state = cpu.get_state();
    cpu.set_state(own_.get_state());
    own_.set_state(cpu_state);
  }

  static inline std::mutex one_at_a_time;
  std::lock_guard<std::mutex> lock_;
  at::Generator own_;
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard on(storage.device());
    c10::DataPtr memory = allocator.allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) {
      std::memcpy(memory.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return generators[index < 0 ? current_index : index];
  }

  // The kernels accept no other kind of generator than the CPU's.
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
};

}  // namespace simulated
