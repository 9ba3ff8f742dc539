// Reads ranges of files and of a pack's members into host or GPU memory, on several threads. One
// thread cannot copy from the page cache as fast as PCIe carries.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <vector>

#include "files/input_file.hpp"
#include "files/pack_record.hpp"
#include "widelane/tensor.hpp"

namespace widelane::files {

/// Whatever is given to add() must live until run() returns.
class ParallelRead {
 public:
  /// All targets are memory on this device.
  explicit ParallelRead(Device device) : device_(device) {}

  /// Adds the bytes of a plain file from `offset` on.
  void add(const std::filesystem::path& file, std::uint64_t offset, std::span<std::byte> target);
  /// Adds the bytes from `offset` on of the member that these records restore. A record that
  /// several ranges share is read once.
  void add(const InputFile& pack, std::span<const ContentRecord> records, std::uint64_t offset,
           std::span<std::byte> target);

  /// Reads all that was added. After the first failure no further task starts.
  void run() const;

 private:
  struct Copy {
    std::uint64_t offset;  ///< In the plain file, or in the record's content.
    std::span<std::byte> target;
  };
  /// Either one copy from a plain file, or all those from one record.
  struct Task {
    const std::filesystem::path* path = nullptr;
    const InputFile* pack = nullptr;
    const ContentRecord* record = nullptr;
    std::vector<Copy> copies{};

    [[nodiscard]] std::size_t file_bytes() const {
      return record != nullptr ? record->head.payload_bytes : copies[0].target.size();
    }
  };
  class Worker;

  Device device_;
  std::vector<Task> tasks_;
  std::map<const ContentRecord*, std::size_t> task_of_;
};

}  // namespace widelane::files
