#include "link/measure.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "core/clock.hpp"
#include "link/routes.hpp"
#include "link/tuning.hpp"

namespace widelane {
namespace {

constexpr u64 kTrialBytes = 8 << 20;
constexpr int kRounds = 3;

template <class Work>
double seconds_for(Work work) {
  const double start = now();
  work();
  return now() - start;
}

// Memory on a GPU that is used on the utility stream, so that no trial waits for the caller's work.
struct TrialBuffer {
  explicit TrialBuffer(Device device)
      : stream(utility_stream(device)),
        memory(gpu::allocate(kTrialBytes, device, stream.stream, gpu::Lifetime::kLasting)) {}

  void copy(void* to, const void* from, u64 bytes) const {
    const gpu::Scope scope(stream.device);
    gpu::copy(to, from, bytes, stream.stream);
    synchronize(stream);
  }

  DeviceStream stream;
  gpu::Memory memory;
};

LinkInfo measure_with_host(Device device, bool outward) {
  const gpu::Scope scope(device);
  const PinnedMemory pool = pinned_memory();
  const u64 bytes =
      std::clamp<u64>((pool.limit - std::min(pool.limit, pool.in_use)) / 2, 1, kTrialBytes);
  const PinnedBlock host(bytes);
  const TrialBuffer buffer(device);
  std::byte* there = buffer.memory.get();
  buffer.copy(there, host.data(), bytes);
  LinkInfo info;
  for (int round = 0; round < kRounds; ++round) {
    const double seconds = seconds_for(
        [&] { buffer.copy(outward ? host.data() : there, outward ? there : host.data(), bytes); });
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
  const TrialBuffer from(source);
  const TrialBuffer to(target);
  const auto trial_by = [&](Route route) -> Trial {
    return [&, route](std::span<const std::byte> sent, std::span<std::byte> arrived) {
      from.copy(from.memory.get(), sent.data(), sent.size());
      const double seconds = seconds_for([&] {
        copy_and_wait({to.memory.get(), from.memory.get(), sent.size()}, from.stream, to.stream,
                      route);
      });
      to.copy(arrived.data(), to.memory.get(), arrived.size());
      return seconds;
    };
  };
  return compare_paths(trial_by(Route::kStaged), has_peer ? trial_by(Route::kPeer) : Trial{});
}

}  // namespace

// The paths take turns, so that other traffic on the link slows both alike. Each pattern is new, so
// stale data cannot pass.
LinkInfo compare_paths(const Trial& host, const Trial& peer) {
  using Peer = LinkInfo::Peer;
  std::vector<std::byte> sent(kTrialBytes);
  std::vector<std::byte> arrived(kTrialBytes);
  u64 seed = 0;
  const auto arrives = [&](const Trial& trial, u64 bytes, double& fastest) {
    ++seed;
    for (u64 at = 0; at < bytes; at += sizeof(u64)) store(&sent[at], scramble((seed << 32) + at));
    const double seconds = trial(std::span(sent).first(bytes), std::span(arrived).first(bytes));
    fastest = std::max(fastest, static_cast<double>(bytes) / seconds);
    return std::memcmp(sent.data(), arrived.data(), bytes) == 0;
  };
  double by_host = 0;
  double by_peer = 0;
  Peer verdict = peer ? Peer::kUsed : Peer::kUnavailable;
  for (const u64 bytes : {u64{1}, u64{4099}, kTrialBytes, kTrialBytes, kTrialBytes}) {
    if (!arrives(host, bytes, by_host))
      throw Error("a copy between the GPUs through host memory arrived damaged");
    if (verdict == Peer::kUsed && !arrives(peer, bytes, by_peer)) verdict = Peer::kCorrupts;
  }
  if (verdict == Peer::kUsed && by_peer <= by_host) verdict = Peer::kSlower;
  return {verdict == Peer::kUsed ? by_peer : by_host, verdict};
}

LinkInfo link_info(Device source, Device target) {
  if (!source.is_cuda() && !target.is_cuda()) throw Error("a link needs a GPU at one end or both");
  static std::mutex mutex;
  static auto& verdicts = *new std::map<std::pair<int, int>, LinkInfo::Peer>;
  const std::lock_guard lock(mutex);
  const std::pair key(source.index, target.index);
  if (!verdicts.contains(key)) {
    const LinkInfo info =
        source.is_cuda() && target.is_cuda()
            ? measure_between(source, target)
            : measure_with_host(source.is_cuda() ? source : target, source.is_cuda());
    observe_speed(source, target, info.bytes_per_second);
    verdicts[key] = info.peer;
  }
  return {known_speed(source, target), verdicts[key]};
}

Route route_between(Device source, Device target) {
  if (!source.is_cuda()) return Route::kFromHost;
  if (!target.is_cuda()) return Route::kToHost;
  const bool uses_peer = source == target ? link_tuning.self_peer
                                          : link_info(source, target).peer == LinkInfo::Peer::kUsed;
  return uses_peer ? Route::kPeer : Route::kStaged;
}

}  // namespace widelane
