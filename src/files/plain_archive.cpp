#include "files/plain_archive.hpp"

#include <utility>

namespace widelane::files {

PlainArchive::PlainArchive(Container container, const std::filesystem::path& path) : names_(1) {
  origin_ = {container, InputFile(path).size()};
  paths_ = {path};
}

PlainArchive::PlainArchive(Container container, const std::filesystem::path& folder,
                           std::vector<std::string> names)
    : names_(std::move(names)) {
  origin_.container = container;
  for (const std::string& name : names_)
    origin_.bytes += InputFile(paths_.emplace_back(folder / name)).size();
}

std::optional<Member> PlainArchive::next() {
  if (opened_ == paths_.size()) return std::nullopt;
  if (file_) earlier_bytes_ += file_->size();
  offset_ = 0;
  const std::size_t index = opened_++;
  return Member{.name = names_[index], .size = file_.emplace(paths_[index]).size()};
}

void PlainArchive::read(std::span<std::byte> into) {
  if (!file_) throw Error("no member is open");
  file_->read(offset_, into);
  skip(into.size());
}

void PlainArchive::skip(std::uint64_t count) {
  offset_ += count;
  advance_to(earlier_bytes_ + offset_, origin_.bytes);
}

}  // namespace widelane::files
