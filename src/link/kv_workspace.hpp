// What a calibrated call has on the GPU: its segments, and the buffers that they take turns with.
#pragma once

#include <vector>

#include "codec/calibrated/binding.hpp"
#include "codec/calibrated/kernels.hpp"
#include "core/gpu.hpp"

namespace widelane {

/// The sections that go through a pipeline together: one large one, or several small ones.
struct KvSegment {
  std::vector<calibrated::Section> sections;
  std::vector<u32> groups;  ///< The number of each section's group in the binding.
  u32* lengths = nullptr;   ///< For an encoder, room for each chunk's.

  [[nodiscard]] bool by_video() const { return sections.front().by_video(); }
  [[nodiscard]] u32 first_chunk() const { return sections.front().first_chunk; }
  [[nodiscard]] u32 end_chunk() const {
    return sections.back().first_chunk + sections.back().chunks();
  }
};

class KvWorkspace {
 public:
  /// A decoder has a `frame`, and an encoder the next two: see Section. The workspace is added to
  /// `memory`, and its tables are uploaded on `stream`.
  KvWorkspace(const calibrated::Binding& binding, const KvHeader& header,
              const KvFrame::State* frame, std::span<const float> priorities, u8* non_finite,
              Stream stream, std::vector<gpu::Memory>& memory);

  /// Segment k has the buffers of segment k - turns().
  [[nodiscard]] u32 turns() const { return static_cast<u32>(buffers_.size()); }
  [[nodiscard]] IndexEntry* index() const { return at<IndexEntry>(index_); }

  /// Each group as one section, without buffers.
  std::vector<calibrated::Section> groups;
  std::vector<KvSegment> segments;

 private:
  /// The sizes of a segment's buffers, or their offsets.
  struct Buffers {
    u64 rows, factors, weighted, token_levels, lengths;

    /// Moves each on by what the section takes of it.
    void add(const calibrated::Section& section, bool encodes);
  };

  /// The offset of a new part of the one allocation, before it is made.
  u64 take(u64 bytes);
  template <class T>
  [[nodiscard]] T* at(u64 offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }
  void plan_buffers(bool encodes);

  u64 bytes_ = 0;
  u64 index_ = 0;
  std::vector<Buffers> buffers_;
  std::vector<std::shared_ptr<const void>> profile_;
  std::shared_ptr<std::byte> tables_;
  std::byte* memory_ = nullptr;
};

}  // namespace widelane
