#include "codec/video/frames.hpp"

#include <algorithm>
#include <atomic>
#include <exception>

#include "codec/video/clip_coder.hpp"
#include "codec/video/engines.hpp"
#include "core/gpu.hpp"
#include "core/threads.hpp"

namespace widelane::video {
namespace {

/// A limit on the pixels that all sessions of one call work on at once. It bounds memory, as each
/// session holds several pictures.
constexpr u32 kMostPixelsAtOnce = 16 << 20;

/// Calls code(clip index, CPU threads for it) for every clip, and rethrows the first failure at the
/// end. A damaged clip does not stop the others; any other failure does.
template <class Session, class Code>
void for_each_clip(const Clips& clips, const Place& tensor, const Engines<Session>& engines,
                   Code code) {
  const u32 sessions = engines.pool ? engines.pool->capacity() : cpu_threads();
  const u32 workers = std::min(
      {sessions, clips.count(), greater(kMostPixelsAtOnce / clips[0].format.pixels(), 1U)});
  const int threads = greater(cpu_threads() / static_cast<int>(workers), 1);
  if (tensor.device.is_cuda()) gpu::synchronize(tensor.stream);
  std::atomic<u32> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  const auto record = [&] {
    const std::lock_guard lock(mutex);
    if (!failure) failure = std::current_exception();
  };
  on_threads(workers, [&](std::size_t) {
    for (u32 i = next++; i < clips.count(); i = next++) {
      try {
        const gpu::Scope scope(tensor.device);
        code(i, threads);
      } catch (const FormatError&) {
        record();
      } catch (...) {
        record();
        next = clips.count();
      }
    }
  });
  if (failure) std::rethrow_exception(failure);
}

void spoil_clip(const Clip& clip, DType dtype, const Place& tensor) {
  Executor(tensor.device)
      .run(SpoilRows{clip, {tensor.data, dtype}, traits_of(dtype).nan}, clip.rows());
}

}  // namespace

std::span<std::byte> encode_frame(const FrameInfo& info, const Place& tensor,
                                  const std::function<std::byte*(std::size_t)>& allocate,
                                  float even_step) {
  const gpu::Scope scope(tensor.device);
  const Layout layout = Layout::of(info);
  const Clips clips = clips_of(info);
  const Engines<Encoder> engines = encoders_of(tensor.device);
  std::vector<Bytes> chunks(clips.count());
  for_each_clip(clips, tensor, engines, [&](u32 i, int threads) {
    engines.with_session(tensor.device, [&](Encoder& encoder) {
      chunks[i] = encode_clip(clips[i], {tensor.data, info.dtype}, {info.codec.qp, even_step},
                              encoder, threads);
    });
  });

  std::vector<u64> starts{layout.index_end()};
  for (const Bytes& chunk : chunks) starts.push_back(starts.back() + chunk.size());
  const std::span frame(allocate(starts.back()), starts.back());
  std::memcpy(frame.data(), layout.header.quads, layout.header.bytes);
  parallel_for(chunks.size(), frame.size(), [&](std::size_t i) {
    std::ranges::copy(chunks[i], &frame[starts[i]]);
    store(&frame[layout.header.bytes + i * sizeof(IndexEntry)],
          IndexEntry{starts[i + 1], checksum(chunks[i], layout.header.checksum, i)});
  });
  return frame;
}

void decode_frame(const Frame& frame, const Place& tensor) {
  const gpu::Scope scope(tensor.device);
  const Layout layout = Layout::of(frame.info());
  const Clips clips = clips_of(frame.info());
  const Numbers numbers{tensor.data, frame.info().dtype};
  const Engines<Decoder> engines = decoders_of(tensor.device);
  for_each_clip(clips, tensor, engines, [&](u32 i, int /*threads*/) {
    const auto chunk = layout.chunk_in(frame.data(), i);
    try {
      if (checksum(chunk, layout.header.checksum, i) != layout.entry_in(frame.data(), i).checksum) {
        check(Status::kBadChecksum);
      }
      check_clip(clips[i], chunk, numbers.bytes());
      engines.with_session(
          tensor.device, [&](Decoder& decoder) { decode_clip(clips[i], chunk, numbers, decoder); });
    } catch (const FormatError&) {
      spoil_clip(clips[i], numbers.dtype, tensor);
      throw;
    }
  });
}

void spoil(const FrameInfo& info, const Place& tensor) {
  const Clips clips = clips_of(info);
  if (tensor.device.is_cuda()) gpu::synchronize(tensor.stream);
  for (u32 i = 0; i < clips.count(); ++i) spoil_clip(clips[i], info.dtype, tensor);
}

}  // namespace widelane::video
