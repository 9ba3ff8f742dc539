// Members that are files of their own.
#pragma once

#include "files/archive.hpp"
#include "files/input_file.hpp"

namespace widelane::files {

class PlainArchive : public Archive {
 public:
  /// One file, whose member has no name.
  PlainArchive(Container container, const std::filesystem::path& path);
  /// Files by their paths within a folder, which become the members' names. For kShards, the index
  /// comes first.
  PlainArchive(Container container, const std::filesystem::path& folder,
               std::vector<std::string> names);

  std::optional<Member> next() override;
  void read(std::span<std::byte> into) override;
  void skip(std::uint64_t count) override;

 private:
  std::vector<std::string> names_;
  std::optional<InputFile> file_;
  std::size_t opened_ = 0;
  std::uint64_t offset_ = 0;
  std::uint64_t earlier_bytes_ = 0;
};

}  // namespace widelane::files
