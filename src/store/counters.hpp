// A store's Prometheus counters, and its rate-limited log of faults.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "core/portable.hpp"

namespace widelane::storage {

enum class Counter {
  kAskedTokens,
  kHitTokens,
  kReadBytes,
  kWrittenBytes,
  kKvBytes,
  kCodedBytes,
  kSavedBytes,
  kDecisions,
  kEvictions,
  kFailures,
};

class Counters {
 public:
  explicit Counters(std::function<void(const std::string&)> log) : log_(std::move(log)) {}

  /// `label` is a tier's name, or a decision.
  void add(Counter counter, const std::string& label, u64 amount);
  void set(Counter counter, const std::string& label, u64 amount);
  /// Counts every fault, but logs at most one a second for each tier and operation.
  void fault(const std::string& tier, const std::string& operation, const std::string& cause);

  /// Runs `work`. If it throws a std::exception, records that as a fault and returns false.
  template <class Work>
  bool attempt(const std::string& tier, const char* operation, const Work& work) {
    try {
      work();
      return true;
    } catch (const std::exception& error) {
      fault(tier, operation, error.what());
      return false;
    }
  }

  [[nodiscard]] std::string in_prometheus() const;

 private:
  std::function<void(const std::string&)> log_;
  mutable std::mutex mutex_;
  std::map<std::pair<Counter, std::string>, u64> values_;
  std::map<std::string, double> quiet_until_;
};

}  // namespace widelane::storage
