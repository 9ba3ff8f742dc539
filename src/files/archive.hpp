// Every input is read as a sequence of members, front to back: the one file, an index and its
// shards, the files of a folder, or the entries of an npz. A pack yields the members that it was
// made from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "widelane/tensor.hpp"

namespace widelane::files {

/// The numbers are stored in packs.
enum class Container : std::uint8_t {
  kSafetensors = 0,
  kNpy = 1,
  kNpz = 2,
  kShards = 3,
  kFolder = 4
};

std::string_view name_of(Container container);

struct Member {
  /// Empty for a lone safetensors or npy file, unless it was found in a folder.
  std::string name{};
  std::uint64_t size = 0;
  /// Whether a zip file holds the member deflated, and whether it marks the name as UTF-8.
  bool deflated = false;
  bool utf8_name = false;
  /// The member's compressed size, if a zip file is being read, and otherwise 0.
  std::uint64_t zipped_bytes = 0;
};

/// What the members came from.
struct Origin {
  Container container = Container::kSafetensors;
  /// The size of those files on disk.
  std::uint64_t bytes = 0;
  /// What opaque npy arrays of this item size hold, if the user has said.
  std::optional<DType> opaque_dtype{};
};

/// A callback that receives the fraction of the input that has been read, from 0 to 1.
using Progress = std::function<void(double)>;

using Consumer = std::function<void(std::span<const std::byte>)>;

class Archive {
 public:
  Archive() = default;
  Archive(const Archive&) = delete;
  Archive& operator=(const Archive&) = delete;
  virtual ~Archive() = default;

  [[nodiscard]] const Origin& origin() const { return origin_; }
  /// The files that are read.
  [[nodiscard]] const std::vector<std::filesystem::path>& paths() const { return paths_; }
  void declare_opaque(DType dtype) { origin_.opaque_dtype = dtype; }
  void report_to(Progress progress) { progress_ = std::move(progress); }

  /// Moves to the next member, passing over the rest of this one unchecked.
  virtual std::optional<Member> next() = 0;
  /// Reads the member's next bytes. The caller must not read past the member's end.
  virtual void read(std::span<std::byte> into) = 0;
  /// Skips bytes, without checking them if that is faster.
  virtual void skip(std::uint64_t count);

  /// Reads `count` more bytes onto the end of `text`.
  void append_to(std::string& text, std::size_t count);
  /// Reads `count` bytes a block at a time.
  void copy(std::uint64_t count, const Consumer& consume);

 protected:
  void advance_to(std::uint64_t position, std::uint64_t end) const;

  Origin origin_;
  std::vector<std::filesystem::path> paths_;

 private:
  Progress progress_;
};

}  // namespace widelane::files
