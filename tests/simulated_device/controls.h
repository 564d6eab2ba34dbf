// What a test can set and read: the switches and the counters.
//
// Python reaches them through ctypes and not as torch ops, so that no torch mode sees the calls.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>

#include <atomic>
#include <map>
#include <mutex>
#include <string>

extern "C" {
bool no_float64 = false;
bool poison = false;
bool sticky_asserts = false;
bool assert_tripped = false;
}

namespace simulated {

// The wording of both errors is the real one, in case the code under test reads it.
void refuse_after_an_assert() {
  TORCH_CHECK(!assert_tripped, "CUDA error: device-side assert triggered");
}

void refuse_missing_dtype(c10::ScalarType dtype) {
  bool is_wide = dtype == c10::kDouble || dtype == c10::kComplexDouble;
  TORCH_CHECK_TYPE(
      !(no_float64 && is_wide),
      "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.");
}

std::mutex totals_lock;
std::map<std::string, int64_t> totals;

void count_wait(const std::string& cause) {
  std::lock_guard lock(totals_lock);
  totals["wait " + cause] += 1;
}

void count_launches(const std::string& op, int64_t launches = 1) {
  std::lock_guard lock(totals_lock);
  totals["launch " + op] += launches;
}

void count_allocation(size_t bytes) {
  std::lock_guard lock(totals_lock);
  totals["memory bytes"] += bytes;
}

}  // namespace simulated

// All that was counted since loading, as lines of "wait|launch|memory NAME COUNT".
extern "C" const char* read_totals() {
  static thread_local std::string text;
  std::lock_guard lock(simulated::totals_lock);
  text.clear();
  for (const auto& [name, count] : simulated::totals) {
    text += name + " " + std::to_string(count) + "\n";
  }
  return text.c_str();
}
