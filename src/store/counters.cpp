#include "store/counters.hpp"

#include <array>
#include <cstdio>

#include "core/clock.hpp"

namespace widelane::storage {
namespace {

struct Family {
  const char* name;
  const char* label;
  const char* help;
};

// The Prometheus metric families, in the order of Counter.
constexpr auto kFamilies = std::to_array<Family>({
    {"asked_tokens", nullptr, "Tokens that were looked up."},
    {"hit_tokens", "tier", "Tokens that were loaded."},
    {"read_bytes", "tier", "Coded bytes that were loaded."},
    {"written_bytes", "tier", "Coded bytes that were stored."},
    {"kv_bytes", nullptr, "Raw bytes of the KV that was coded."},
    {"coded_bytes", nullptr, "What that KV took, headers included."},
    {"saved_bytes", nullptr, "What coding saved."},
    {"decisions", "decision", "Hits that were fetched, recomputed, or both."},
    {"evictions", "tier", "Chunks that this process evicted."},
    {"failures", "tier", "Faults, each of which ended in a miss or a lost write."},
});

std::string labels_of(Counter counter, const std::string& label) {
  const char* name = kFamilies.at(static_cast<std::size_t>(counter)).label;
  return name == nullptr ? "" : std::string(name) + "=\"" + label + '"';
}

}  // namespace

void Counters::add(Counter counter, const std::string& label, u64 amount) {
  const std::scoped_lock lock(mutex_);
  values_[{counter, labels_of(counter, label)}] += amount;
}

void Counters::set(Counter counter, const std::string& label, u64 amount) {
  const std::scoped_lock lock(mutex_);
  values_[{counter, labels_of(counter, label)}] = amount;
}

void Counters::fault(const std::string& tier, const std::string& operation,
                     const std::string& cause) {
  const std::string labels =
      labels_of(Counter::kFailures, tier) + ",operation=\"" + operation + '"';
  {
    const std::scoped_lock lock(mutex_);
    ++values_[{Counter::kFailures, labels}];
    if (now() < quiet_until_[labels]) return;
    quiet_until_[labels] = now() + 1;
  }
  std::string message = "the store's " + tier + " tier failed to " + operation + ": " + cause;
  std::erase_if(message, [](unsigned char letter) { return letter < ' '; });
  if (!log_) {
    std::fprintf(stderr, "widelane: %s\n", message.c_str());
    return;
  }
  try {
    log_(message);
  } catch (...) {  // NOLINT(bugprone-empty-catch): on a store's thread, it would end the process.
  }
}

std::string Counters::in_prometheus() const {
  const std::scoped_lock lock(mutex_);
  std::string text;
  for (std::size_t i = 0; i < kFamilies.size(); ++i) {
    const std::string name = std::string("widelane_store_") + kFamilies[i].name + "_total";
    text.append("# HELP ").append(name).append(" ").append(kFamilies[i].help).append("\n");
    text.append("# TYPE ").append(name).append(" counter\n");
    for (const auto& [key, value] : values_) {
      if (static_cast<std::size_t>(key.first) != i) continue;
      text.append(name).append(key.second.empty() ? "" : '{' + key.second + '}');
      text.append(" ").append(std::to_string(value)).append("\n");
    }
  }
  return text;
}

}  // namespace widelane::storage
