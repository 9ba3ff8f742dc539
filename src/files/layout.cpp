#include "files/layout.hpp"

#include <utility>

#include "files/model_folder.hpp"
#include "files/npy.hpp"
#include "files/safetensors.hpp"
#include "format/errors.hpp"
#include "format/limits.hpp"

namespace widelane::files {

bool Scanner::next() {
  std::optional<Member> member = archive_.next();
  if (!member) return false;
  member_ = std::move(*member);
  check_limit("members", ++members_, kMaxMembers);
  layout_ = {};
  layout_ = within(place(), [&] { return read_layout(); });
  tensors_ += layout_.tensors.size();
  check_limit("tensors", tensors_, kMaxTensors);
  return true;
}

std::string Scanner::place() const { return member_.name.empty() ? "" : in_quotes(member_.name); }

Layout Scanner::read_layout() {
  const Origin& origin = archive_.origin();
  if (origin.container == Container::kNpy || origin.container == Container::kNpz) {
    return read_npy_layout(archive_, member_, origin.opaque_dtype);
  }
  if (origin.container == Container::kShards && members_ == 1) return {};
  if (origin.container == Container::kFolder && !names_safetensors(member_.name)) return {};
  return read_safetensors_layout(archive_, member_.size);
}

}  // namespace widelane::files
