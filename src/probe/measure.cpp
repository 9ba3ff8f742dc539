#include "probe/measure.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <random>
#include <sstream>

#include "codec/calibrated/products.hpp"
#include "core/clock.hpp"
#include "core/descriptor.hpp"
#include "core/gpu.hpp"
#include "core/threads.hpp"
#include "format/errors.hpp"
#include "probe/sample.hpp"
#include "widelane/attention.hpp"
#include "widelane/batch.hpp"
#include "widelane/link.hpp"

namespace widelane::probing {
namespace {

using planning::Link;
using Memory = std::shared_ptr<std::byte>;
// Larger than any cache.
constexpr std::size_t kLarge = 256 << 20;
constexpr std::size_t kPage = 4096;
// A link is timed on the parts of a buffer in turn.
constexpr std::size_t kLinkBytes = 2 * kLarge;
constexpr std::size_t kPartBytes = kLinkBytes / 8;

void finish(Device device) {
  if (device.is_cuda()) gpu::synchronize(Stream{});
}

/// The time of one call, as the median of three runs of about `seconds` each. `device` must be
/// current, and is synchronised once per run, not after each call.
double seconds_of(Device device, const std::function<void()>& call, double seconds = 0.01) {
  const auto run = [&](int calls) {
    const double start = now();
    for (int i = 0; i < calls; ++i) call();
    finish(device);
    return (now() - start) / calls;
  };
  run(1);
  const int calls = static_cast<int>(std::clamp(seconds / run(1), 1.0, 2e4 * seconds));
  std::array times{run(calls), run(calls), run(calls)};
  std::ranges::sort(times);
  return times[1];
}

/// The time of one call as a serving engine would run it: from a CUDA graph of `calls` calls, and
/// for long enough that the card slows to its power limit.
double steady_seconds_of(Device gpu, const std::function<void(Stream)>& call, std::size_t calls) {
  call({});
  const auto graph = gpu::capture([&](Stream stream) {
    for (std::size_t i = 0; i < calls; ++i) call(stream);
  });
  return seconds_of(gpu, graph, 0.1) / static_cast<double>(calls);
}

/// The median time of `copy(offset)`, which moves one part. A link's speed depends on where the
/// host's pages lie and on what else the host is doing, so this takes many parts, for `seconds`.
double seconds_of_a_part(double seconds, const std::function<void(std::size_t)>& copy) {
  std::vector<double> times;
  for (const double end = now() + seconds; times.size() < 3 || now() < end;) {
    const double start = now();
    copy(times.size() * kPartBytes % kLinkBytes);
    times.push_back(now() - start);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

Memory on_host(std::size_t bytes) {
  Memory memory(static_cast<std::byte*>(std::aligned_alloc(kPage, bytes + -bytes % kPage)),
                std::free);
  if (!memory) throw Error("out of memory for the probe");
  std::memset(memory.get(), 1, bytes);
  return memory;
}

Memory allocate(Device device, std::size_t bytes) {
  const gpu::Scope scope(device);
  return device.is_cuda() ? gpu::allocate_unpooled(bytes, device) : on_host(bytes);
}

/// Memory on a GPU, or pinned on the host.
Memory link_end(Device device, std::size_t bytes) {
  if (device.is_cuda()) return allocate(device, bytes);
  Memory memory(static_cast<std::byte*>(gpu::allocate_pinned(bytes)), gpu::free_pinned);
  if (!memory) throw Error("the system refused to pin memory");
  return memory;
}

Memory filled(Device device, std::size_t bytes, std::span<const std::byte> pattern) {
  Memory memory = allocate(device, bytes);
  for (std::size_t at = 0; at < bytes; at += pattern.size()) {
    const Shape shape{static_cast<std::int64_t>(std::min(pattern.size(), bytes - at))};
    move({const_cast<std::byte*>(pattern.data()), DType::kUInt8, shape},
         {memory.get() + at, DType::kUInt8, shape, device}, {.codec = Codec::raw()});
  }
  return memory;
}

/// Numbers near 1 with random signs and fractions, as float16 or float32. Zeros would draw less
/// power, and run faster than real weights.
std::vector<std::uint16_t> noise() {
  std::vector<std::uint16_t> halves(1 << 20);
  std::mt19937 random(1);
  for (std::uint16_t& half : halves) half = (random() & 0x83FF) | 0x3800;
  return halves;
}

}  // namespace

planning::Roofline measure_products(Device device) {
  const gpu::Scope scope(device);
  const bool on_gpu = device.is_cuda();
  const std::size_t value = on_gpu ? 2 : 4;
  const u32 most_rows = on_gpu ? 4096 : 512;
  const u32 widest = on_gpu ? 8192 : 2048;
  const auto pattern = noise();
  const Memory weights = filled(device, kLarge, std::as_bytes(std::span(pattern)));
  const Memory inputs =
      filled(device, value * most_rows * widest, std::as_bytes(std::span(pattern)));
  const Memory outputs = allocate(device, value * most_rows * widest);
  std::vector<planning::Timing> timings;
  for (const u32 side : {widest / 8, widest / 2, widest}) {
    for (const u32 share : {most_rows, 256U, 64U, 32U, 16U, 8U, 4U, 1U}) {
      const u32 rows = most_rows / share;
      const std::size_t matrix = value * side * side;
      const std::size_t matrices = kLarge / matrix;
      // Use different weights in each call, as a model does, so that they are not in a cache.
      const auto next = [&, turn = std::size_t{0}](Stream stream) mutable {
        const std::byte* own = weights.get() + turn++ % matrices * matrix;
        const calibrated::Product product{
            rows, side, side, {inputs.get(), side}, {own, side}, {outputs.get(), side}, true};
        if (on_gpu) {
          calibrated::multiply_on_gpu(product, stream);
        } else {
          calibrated::multiply_on_cpu(product);
        }
      };
      timings.push_back(planning::product(rows, side, side, static_cast<double>(value)));
      timings.back().seconds = on_gpu ? steady_seconds_of(device, next, matrices)
                                      : seconds_of(device, std::bind_front(next, Stream{}));
    }
  }
  return planning::Roofline::fit(timings);
}

double measure_memory(Device device) {
  const gpu::Scope scope(device);
  const Memory from = allocate(device, kLarge);
  const Memory to = allocate(device, kLarge);
  const auto threads = static_cast<std::size_t>(cpu_threads());
  const std::size_t part = kLarge / threads;
  return 2.0 * kLarge / seconds_of(device, [&] {
           if (device.is_cuda()) return gpu::copy(to.get(), from.get(), kLarge, {});
           parallel_for(threads, kLarge, [&](std::size_t i) {
             std::memcpy(to.get() + i * part, from.get() + i * part, part);
           });
         });
}

double estimate_python_layer() {
  constexpr double kSeconds = 0.3;
  // On the Xeon of a quiet H100 server, a round took 91 us and a layer 730. On a busy one a layer
  // took a quarter longer, which the rounds barely showed.
  constexpr double kRoundsPerLayer = 8;
  // Like an interpreter, a round branches, allocates and calls many small library functions.
  std::map<std::string, std::string> names;
  double rounds = 0;
  const double start = now();
  while (now() < start + kSeconds) {
    for (int layer = 0; layer < 256; ++layer) {
      std::ostringstream text;
      text << "layers." << layer << ".attention.weight";
      names[text.str()] = text.str();
    }
    rounds += 1;
  }
  return kRoundsPerLayer * (now() - start) / rounds;
}

Link measure_link(Device source, Device target, double seconds) {
  const gpu::Scope scope(source.is_cuda() ? source : target);
  const Memory from = link_end(source, kLinkBytes);
  const Memory to = link_end(target, kLinkBytes);
  const auto copy = [&](std::size_t offset, std::size_t bytes) {
    const Shape shape{static_cast<std::int64_t>(bytes)};
    move({from.get() + offset, DType::kUInt8, shape, source},
         {to.get() + offset, DType::kUInt8, shape, target}, {.codec = Codec::raw()});
  };
  const double whole =
      seconds_of_a_part(seconds, [&](std::size_t offset) { copy(offset, kPartBytes); });
  // Other programs can only delay a short copy, so the quickest counts. On a card that they use,
  // even that can be held up for longer than a long one takes.
  double latency = whole / 2;
  for (const double end = now() + seconds / 10; now() < end;) {
    const double start = now();
    copy(0, kPage);
    latency = std::min(latency, now() - start);
  }
  return {name_of(source) + " to " + name_of(target), Link::Kind::kPcie,
          kPartBytes / (whole - latency), latency, planning::kMeasured};
}

double measure_duplex(Device gpu, double seconds) {
  const gpu::Scope scope(gpu);
  const Memory host = link_end(Device::cpu(), kLinkBytes);
  const Memory card = link_end(gpu, kLinkBytes);
  const Stream up = gpu::create_stream();
  const Stream down = gpu::create_stream();
  return kPartBytes / seconds_of_a_part(seconds, [&](std::size_t offset) {
           const std::size_t other = (offset + kLinkBytes / 2) % kLinkBytes;
           gpu::copy(host.get() + offset, card.get() + offset, kPartBytes, up);
           gpu::copy(card.get() + other, host.get() + other, kPartBytes, down);
           gpu::synchronize(up);
           gpu::synchronize(down);
         });
}

planning::CodecCost measure_codec(const Codec& codec, Device device) {
  const gpu::Scope scope(device);
  const std::vector<std::byte> sample = synthetic_kv();
  const std::int64_t heads = kSampleHeads * (device.is_cuda() ? 32 : 4);
  const Memory values = filled(device, sample.size() / kSampleHeads * heads, sample);
  const Memory results = filled(device, 16, std::vector<std::byte>(16));
  const auto seconds_for = [&](const Shape& shape) {
    const TensorView tensor{values.get(), DType::kBFloat16, shape, device};
    const std::size_t room = max_frame_bytes(codec, tensor.dtype, shape);
    const std::size_t spare = workspace_bytes({&tensor, 1}, codec);
    const Memory coded = allocate(device, room);
    const Memory workspace = allocate(device, spare + 16);
    const std::span frame(coded.get(), room);
    const std::span<const std::byte> written = frame;
    const double encoding = seconds_of(device, [&] {
      encode_into({&tensor, 1}, codec, {&frame, 1}, reinterpret_cast<std::int64_t*>(results.get()),
                  {workspace.get(), spare});
    });
    return std::pair(encoding, seconds_of(device, [&] {
                       decode_into({&written, 1}, codec, {&tensor, 1},
                                   reinterpret_cast<Status*>(results.get() + 8),
                                   {workspace.get(), spare});
                     }));
  };
  const Shape whole{heads, kSampleTokens, kSampleChannels};
  const auto [encoding, decoding] = seconds_for(whole);
  const auto [first, last] = seconds_for({1, kSampleTokens, kSampleChannels});
  const auto bytes = static_cast<double>(size_of(DType::kBFloat16, whole));
  return {codec.spec(),       1, bytes / encoding, bytes / decoding, (first + last) / 2,
          planning::kMeasured};
}

double measure_attention(const Codec& codec, Device device) {
  const gpu::Scope scope(device);
  const std::size_t bytes = device.is_cuda() ? 4 * kLarge : kLarge;
  const std::vector<std::byte> sample = synthetic_kv();
  const Memory values = filled(device, sample.size(), sample);
  const TensorView page{
      values.get(), DType::kBFloat16, {kSampleHeads, kSampleTokens, kSampleChannels}, device};
  AttentionCache cache(codec, 2 * bytes, device);
  for (std::size_t held = 0; held < bytes; held += 2 * sample.size()) cache.append(0, page, page);
  const Shape shape{1, kSampleHeads, 4, kSampleChannels};
  const Memory outputs = allocate(device, size_of(page.dtype, shape));
  const Memory sums = allocate(device, sizeof(float) * kSampleHeads * 4);
  const AttentionCache::Reach all{0};
  return static_cast<double>(bytes) / seconds_of(device, [&] {
           cache.attend({&all, 1}, {values.get(), page.dtype, shape, device}, 0.01F,
                        {outputs.get(), page.dtype, shape, device},
                        {sums.get(), DType::kFloat32, {1, kSampleHeads, 4}, device});
         });
}

Disk measure_disk(const std::filesystem::path& folder) {
  constexpr std::size_t kBlock = 4 << 20;
  constexpr double kLongest = 4;
  std::string name = folder / ".widelane-XXXXXX";
  const Descriptor file(mkostemp(name.data(), O_CLOEXEC));
  if (!file || unlink(name.c_str()) != 0) files::fail_io("write in", folder);
  const bool is_direct = fcntl(file.get(), F_SETFL, O_DIRECT) == 0;
  const auto pattern = noise();
  const Memory block = filled(Device::cpu(), kBlock, std::as_bytes(std::span(pattern)));

  double start = now();
  std::size_t size = 0;
  for (; size < kLarge && now() - start < kLongest; size += kBlock) {
    errno = ENOSPC;  // For a short write.
    if (write(file.get(), block.get(), kBlock) != kBlock) files::fail_io("write in", folder);
  }
  if (fdatasync(file.get()) != 0) files::fail_io("write in", folder);
  const double writing = static_cast<double>(size) / (now() - start);
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);

  const auto read_at = [&](std::size_t offset, std::size_t bytes) {
    if (pread(file.get(), block.get(), bytes, static_cast<off_t>(offset)) < 0)
      files::fail_io("read in", folder);
  };
  start = now();
  std::size_t read = 0;
  for (; read < size && now() - start < kLongest; read += kBlock) read_at(read, kBlock);
  const double reading = static_cast<double>(read) / (now() - start);
  std::mt19937 random(1);
  const double latency =
      seconds_of(Device::cpu(), [&] { read_at(random() % (size / kPage) * kPage, kPage); });
  return {{"disk", Link::Kind::kDisk, reading, latency, planning::kMeasured}, writing, is_direct};
}

}  // namespace widelane::probing
