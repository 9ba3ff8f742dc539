#include "codec/video/clip_coder.hpp"

#include <algorithm>
#include <bit>

namespace widelane::video {
namespace {

Content content_of(const Clip& clip) {
  if (!clip.holds_images()) return Content::kTiles;
  return clip.pictures == 1 ? Content::kImage : Content::kStack;
}

/// The statistics that an encoder gathers before it draws a clip's pictures: the table of offsets
/// and steps, and the rows to store exactly.
class ClipStats {
 public:
  ClipStats(const Clip& clip, Numbers tensor, float even_step, const Executor& executor)
      : table(clip.table_bytes(tensor.bytes())) {
    if (clip.format.depth == 8) {
      store(table.data(), Ranges::of_bytes(tensor.dtype));
      return;
    }
    std::vector<u32> marks(ceil_div(clip.rows(), 32U));
    const u64 bytes = table.size() + marks.size() * sizeof(u32);
    memory_ = executor.allocate(bytes);
    executor.clear(memory_.get(), bytes);
    if (clip.holds_images()) {
      executor.run(
          MeasureImages{clip, tensor, reinterpret_cast<Extremes*>(memory_.get()), own_marks()},
          clip.rows());
    } else {
      executor.run(MeasureTiles{{clip, tensor, memory_.get()}, own_marks(), even_step}, clip.tiles);
    }
    executor.copy(table.data(), memory_.get(), table.size());
    executor.copy(marks.data(), own_marks(), marks.size() * sizeof(u32));
    executor.wait();
    if (clip.holds_images()) store(table.data(), load<Extremes>(table.data()).ranges(clip.format));
    for (u32 word = 0; word < marks.size(); ++word) {
      for (u32 bits = marks[word]; bits != 0; bits &= bits - 1) {
        exact_rows.push_back(32 * word + std::countr_zero(bits));
      }
    }
  }

  void paint(const Clip& clip, Numbers tensor, u32 picture, const Planes& canvas,
             const Executor& executor) const {
    if (clip.holds_images()) {
      executor.run(PaintImage{{clip.region, tensor, load<Ranges>(table.data()), picture, canvas}},
                   clip.format.pixels());
    } else {
      executor.run(PaintTiles{{clip, tensor, memory_.get()}, own_marks(), canvas},
                   3 * clip.format.pixels());
    }
  }

  Bytes table;
  std::vector<u32> exact_rows;

 private:
  [[nodiscard]] u32* own_marks() const {
    return reinterpret_cast<u32*>(memory_.get() + table.size());
  }

  Scratch memory_;
};

}  // namespace

Bytes encode_clip(const Clip& clip, Numbers tensor, const ClipOptions& options, Encoder& encoder,
                  int threads) {
  const Executor& executor = encoder.executor;
  const ClipStats stats(clip, tensor, options.even_step, executor);
  ClipHead head{.exact_rows = static_cast<u32>(stats.exact_rows.size())};
  const ClipParts parts(clip, tensor.bytes(), head);
  Bytes chunk(parts.stream);
  std::ranges::copy(stats.table, &chunk[parts.table]);
  if (head.exact_rows > 0) {
    const auto list = std::as_bytes(std::span(stats.exact_rows));
    std::ranges::copy(list, &chunk[parts.list]);
    const Scratch shared = executor.upload(list);
    const Scratch rows = executor.allocate(parts.stream - parts.exact);
    executor.run(CopyRows{clip, tensor, reinterpret_cast<const u32*>(shared.get()), rows.get(),
                          Direction::kEncode},
                 head.exact_rows * kClipRow);
    executor.copy(&chunk[parts.exact], rows.get(), parts.stream - parts.exact);
    executor.wait();
  }
  if (head.exact_rows < clip.rows()) {
    const Planes canvas = encoder.start({clip.format, options.qp, content_of(clip)}, threads);
    for (u32 picture = 0; picture < clip.pictures; ++picture) {
      stats.paint(clip, tensor, picture, canvas, executor);
      encoder.submit(picture == 0, chunk);
    }
    encoder.finish(chunk);
    if (chunk.size() - parts.stream > clip.most_stream_bytes()) {
      throw Unavailable("the video encoder made more bytes than a frame allows");
    }
    head.stream_bytes = chunk.size() - parts.stream;
    head.encoder = encoder.name();
  }
  chunk.resize(ClipParts(clip, tensor.bytes(), head).end);
  store(chunk.data(), head);
  return chunk;
}

void check_clip(const Clip& clip, std::span<const std::byte> chunk, u32 number_bytes) {
  if (chunk.size() < sizeof(ClipHead)) check(Status::kBadChunk);
  const auto head = load<ClipHead>(chunk.data());
  const ClipParts parts(clip, number_bytes, head);
  if (parts.end != chunk.size() || (head.stream_bytes == 0) != (head.exact_rows == clip.rows())) {
    check(Status::kBadChunk);
  }
  for (u64 i = 0, least = 0; i < head.exact_rows; ++i) {
    const u32 row = load<u32>(&chunk[parts.list + i * sizeof(u32)]);
    if (row < least || row >= clip.rows()) check(Status::kBadChunk);
    least = row + 1;
  }
}

void decode_clip(const Clip& clip, std::span<const std::byte> chunk, Numbers tensor,
                 Decoder& decoder) {
  const Executor& executor = decoder.executor;
  const auto head = load<ClipHead>(chunk.data());
  const ClipParts parts(clip, tensor.bytes(), head);
  const Scratch sides = executor.upload(chunk.first(parts.stream));
  if (head.stream_bytes > 0) {
    u32 shown = 0;
    decoder.start(clip.format, content_of(clip));
    decoder.decode(chunk.subspan(parts.stream, head.stream_bytes), [&](const Planes& planes) {
      if (shown == clip.pictures) refuse_stream();
      if (clip.holds_images()) {
        executor.run(
            ReadImage{{clip.region, tensor, load<Ranges>(&chunk[parts.table]), shown, planes}},
            clip.region.width * clip.region.height);
      } else {
        executor.run(ReadTiles{{clip, tensor, sides.get() + parts.table}, planes},
                     clip.rows() * (kClipRow / ReadTiles::kRun));
      }
      ++shown;
    });
    if (shown < clip.pictures) refuse_stream();
  }
  executor.run(CopyRows{clip, tensor, reinterpret_cast<const u32*>(sides.get() + parts.list),
                        sides.get() + parts.exact, Direction::kDecode},
               head.exact_rows * kClipRow);
  executor.wait();
}

}  // namespace widelane::video
