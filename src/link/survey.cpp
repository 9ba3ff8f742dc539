#include "link/survey.hpp"

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "link/transit.hpp"
#include "link/tuning.hpp"

namespace widelane {
namespace {

constexpr u64 kTrialBytes = 8 << 20;
constexpr int kRounds = 3;

template <class Work>
double seconds_for(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Memory on a GPU with a stream of its own, so that no trial waits for the caller's work.
class Bench {
 public:
  explicit Bench(Device device)
      : port_(device, {}), memory_(gpu::allocate(kTrialBytes, device, port_.lasting())) {
    port_.settle();  // Every copy below is waited for.
  }

  [[nodiscard]] GpuEnd end() const { return {memory_.get(), port_.device(), port_.lasting()}; }

  void copy(void* to, const void* from, u64 bytes) const {
    const gpu::Scope scope(port_.device());
    gpu::copy(to, from, bytes, port_.lasting());
    gpu::synchronize(port_.lasting());
  }

 private:
  Port port_;
  gpu::Memory memory_;
};

// Bytes a second, or nothing if any byte arrived wrong. Each pattern is new, so stale data cannot
// pass.
std::optional<double> verified_speed(const Trial& trial, u64 seed) {
  std::vector<std::byte> sent(kTrialBytes);
  std::vector<std::byte> arrived(kTrialBytes);
  double best = 0;
  for (const u64 bytes : {u64{1}, u64{4099}, kTrialBytes, kTrialBytes, kTrialBytes}) {
    ++seed;
    for (u64 at = 0; at < bytes; at += sizeof(u64)) store(&sent[at], scramble((seed << 32) + at));
    const double seconds = trial(std::span(sent).first(bytes), std::span(arrived).first(bytes));
    if (std::memcmp(sent.data(), arrived.data(), bytes) != 0) return std::nullopt;
    best = std::max(best, static_cast<double>(bytes) / seconds);
  }
  return best;
}

LinkInfo measure_with_host(Device device, bool outward) {
  const gpu::Scope scope(device);
  const PinnedMemory pool = pinned_memory();
  const u64 bytes =
      std::clamp<u64>((pool.limit - std::min(pool.limit, pool.in_use)) / 2, 1, kTrialBytes);
  const PinnedBlock host = take_pinned(bytes);
  const Bench bench(device);
  std::byte* there = bench.end().data;
  bench.copy(there, host.data(), bytes);
  LinkInfo info;
  for (int round = 0; round < kRounds; ++round) {
    const double seconds = seconds_for(
        [&] { bench.copy(outward ? host.data() : there, outward ? there : host.data(), bytes); });
    info.bytes_per_second = std::max(info.bytes_per_second, static_cast<double>(bytes) / seconds);
  }
  return info;
}

bool open_peer_path(Device source, Device target) {
  const auto reaches = [](Device from, Device to) {
    const gpu::Scope scope(from);
    return gpu::enable_peer(to);
  };
  return source != target && reaches(source, target) && reaches(target, source);
}

LinkInfo measure_between(Device source, Device target) {
  const bool has_peer = open_peer_path(source, target);
  const Bench from(source);
  const Bench to(target);
  const auto trial_by = [&](bool by_peer) -> Trial {
    return [&, by_peer](std::span<const std::byte> sent, std::span<std::byte> arrived) {
      from.copy(from.end().data, sent.data(), sent.size());
      const double seconds =
          seconds_for([&] { copy_between(sent.size(), from.end(), to.end(), {by_peer}); });
      to.copy(arrived.data(), to.end().data, arrived.size());
      return seconds;
    };
  };
  return compare_paths(trial_by(false), has_peer ? trial_by(true) : Trial{});
}

}  // namespace

LinkInfo compare_paths(const Trial& host, const Trial& peer) {
  const std::optional<double> by_host = verified_speed(host, 0);
  if (!by_host) throw Error("a copy between the GPUs through host memory arrived damaged");
  if (!peer) return {*by_host, LinkInfo::Peer::kUnavailable};
  const std::optional<double> by_peer = verified_speed(peer, 100);
  if (!by_peer) return {*by_host, LinkInfo::Peer::kCorrupts};
  return *by_peer > *by_host ? LinkInfo{*by_peer, LinkInfo::Peer::kUsed}
                             : LinkInfo{*by_host, LinkInfo::Peer::kSlower};
}

LinkInfo link_info(Device source, Device target) {
  if (!source.is_cuda() && !target.is_cuda()) throw Error("a link needs a GPU at one end or both");
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<int, int>, LinkInfo>;
  const std::lock_guard lock(mutex);
  const std::pair key(source.index, target.index);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  const LinkInfo info =
      source.is_cuda() && target.is_cuda()
          ? measure_between(source, target)
          : measure_with_host(source.is_cuda() ? source : target, source.is_cuda());
  return known[key] = info;
}

bool uses_peer(Device source, Device target) {
  if (source == target) return link_tuning.self_peer;
  return link_info(source, target).peer == LinkInfo::Peer::kUsed;
}

}  // namespace widelane
