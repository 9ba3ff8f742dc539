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
  /// A layer's keys or values, and the number of its block table.
  struct Pool {
    const TensorView* view;
    int group;
  };

  /// The tensor has the tokens of `range`, of which only `part` is read or written. It is not
  /// empty. On a GPU, its tables are uploaded on the cache's stream, and are added to `memory`.
  /// With `widens`, the pools are float8 and the tensor is bfloat16.
  Blocks(std::span<const Pool> pools, bool widens, const PagedKv& kv, TokenRange range,
         TokenRange part, std::vector<gpu::Memory>& memory);

  /// A word beside the tables, for a decoder's status. Every block of a scatter reads that, which
  /// would be too slow in host memory.
  [[nodiscard]] Status* status() const { return status_; }

  void gather(const Window& window, Stream stream) const { copy(window, true, {}, {}, stream); }
  /// If `status` tells of a failure by then, it writes that to `report` and nothing else.
  void scatter(const Window& window, Stream stream, const Status* status = nullptr,
               Status* report = nullptr) const {
    copy(window, false, status, report, stream);
  }

 private:
  void copy(const Window& window, bool to_window, const Status* status, Status* report,
            Stream stream) const;

  Device device_;
  BlockCopy copy_{};
  std::vector<BlockCopy::Pool> pools_;
  std::vector<std::int64_t> blocks_;
  Status* status_ = nullptr;
};

}  // namespace widelane
