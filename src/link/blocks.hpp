// Some tokens of pools that are alike, as one tensor that is dense only a window at a time.
#pragma once

#include <span>
#include <vector>

#include "core/gpu.hpp"
#include "link/block_copy.hpp"
#include "widelane/paged.hpp"

namespace widelane {

class Blocks {
 public:
  /// The tensor has the tokens of `range`, of which only `part` is read or written. It is not
  /// empty. On a GPU, its tables are made and freed in the order of the cache's stream.
  Blocks(std::span<const TensorView* const> pools, const PagedKv& kv, TokenRange range,
         TokenRange part);

  void gather(const Window& window, Stream stream) const { copy(window, true, nullptr, stream); }
  /// Unless `status`, which lies on their device, tells of a failure by then.
  void scatter(const Window& window, Stream stream, const Status* status = nullptr) const {
    copy(window, false, status, stream);
  }

 private:
  void copy(const Window& window, bool to_window, const Status* status, Stream stream) const;

  Device device_;
  BlockCopy copy_{};
  std::vector<BlockCopy::Pool> pools_;
  gpu::Memory tables_;
};

}  // namespace widelane
