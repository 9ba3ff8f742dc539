#include "files/plain_archive.hpp"

#include <utility>

namespace widelane::files {

PlainArchive::PlainArchive(Container container, const std::filesystem::path& path)
    : PlainArchive(container, std::vector{path}) {
  keeps_names_ = false;
}

PlainArchive::PlainArchive(Container container, std::vector<std::filesystem::path> paths) {
  origin_.container = container;
  paths_ = std::move(paths);
  for (const auto& path : paths_) origin_.bytes += InputFile(path).size();
}

std::optional<Member> PlainArchive::next() {
  if (opened_ == paths_.size()) return std::nullopt;
  if (file_) earlier_bytes_ += file_->size();
  const std::filesystem::path& path = paths_[opened_++];
  offset_ = 0;
  Member member{.size = file_.emplace(path).size()};
  if (keeps_names_) member.name = path.filename();
  return member;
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
