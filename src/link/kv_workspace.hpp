// What a calibrated call has on the GPU: its sections, and the buffers that they take turns with.
#pragma once

#include <vector>

#include "codec/calibrated/binding.hpp"
#include "codec/calibrated/kernels.hpp"
#include "link/pinned_pool.hpp"
#include "link/port.hpp"

namespace widelane {

/// A Port that is declared after it waits before it is freed.
class KvWorkspace {
 public:
  /// `frame` is null for an encoder.
  KvWorkspace(const calibrated::Binding& binding, const KvHeader& header, std::span<const u8> sinks,
              const KvFrame::State* frame, Stream stream);

  /// Fills `sections`, and forks the port.
  void start(Port& port, u8* unfit);

  struct Streams {
    Stream coder;  ///< For the large product and the entropy coder.
    Stream cache;  ///< For a decoder's other work.
  };
  /// Section k has the streams and buffers of section k - turns().
  [[nodiscard]] u32 turns() const { return static_cast<u32>(buffers_.size()); }
  [[nodiscard]] Streams streams(Port& port, u32 k) const;
  [[nodiscard]] calibrated::Slots slots(u32 k) const;
  /// An encoder has one for each turn, and a decoder a ring.
  [[nodiscard]] std::byte* packed(u32 k) const {
    return at<std::byte>(packed_[k % packed_.size()]);
  }
  [[nodiscard]] IndexEntry* index() const { return at<IndexEntry>(index_); }

  std::vector<calibrated::Section> groups;
  std::vector<calibrated::Section> sections;

 private:
  struct Buffers {
    u64 rows, factors, weighted, token_levels, slots, lengths;
  };

  /// The offset of a new part of the one allocation, before it is made.
  u64 take(u64 bytes);
  template <class T>
  [[nodiscard]] T* at(u64 offset) const {
    return reinterpret_cast<T*>(memory_.get() + offset);
  }
  void plan_buffers(const KvFrame::State* frame);

  const calibrated::Binding& binding_;
  u64 bytes_ = 0;
  u64 staged_bytes_ = 0;
  u64 index_ = 0;
  std::vector<Buffers> buffers_;
  std::vector<u64> packed_;
  std::vector<std::shared_ptr<const void>> profile_;
  PinnedBlock staging_;
  gpu::Memory memory_;
};

}  // namespace widelane
