// What a calibrated call has on the GPU: its sections, and the buffers that they take turns with.
#pragma once

#include <vector>

#include "codec/calibrated/binding.hpp"
#include "codec/calibrated/kernels.hpp"
#include "core/gpu.hpp"

namespace widelane {

class KvWorkspace {
 public:
  /// A decoder has a `frame`, and an encoder the next two: see Section. The workspace is added to
  /// `memory`, and its tables are uploaded on `stream`.
  KvWorkspace(const calibrated::Binding& binding, const KvHeader& header,
              const KvFrame::State* frame, std::span<const float> priorities, u8* non_finite,
              Stream stream, std::vector<gpu::Memory>& memory);

  /// Section k has the buffers of section k - turns().
  [[nodiscard]] u32 turns() const { return static_cast<u32>(buffers_.size()); }
  [[nodiscard]] calibrated::Slots slots(u32 k) const;
  [[nodiscard]] IndexEntry* index() const { return at<IndexEntry>(index_); }

  /// Each group as one section, without buffers.
  std::vector<calibrated::Section> groups;
  std::vector<calibrated::Section> sections;
  /// The number of each section's group.
  std::vector<u32> group_of;

 private:
  struct Buffers {
    u64 rows, factors, weighted, token_levels, slots, lengths;
  };

  /// The offset of a new part of the one allocation, before it is made.
  u64 take(u64 bytes);
  template <class T>
  [[nodiscard]] T* at(u64 offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }
  void plan_buffers(bool encodes);

  const calibrated::Binding& binding_;
  u64 bytes_ = 0;
  u64 index_ = 0;
  std::vector<Buffers> buffers_;
  std::vector<std::shared_ptr<const void>> profile_;
  std::shared_ptr<std::byte> tables_;
  std::byte* memory_ = nullptr;
};

}  // namespace widelane
