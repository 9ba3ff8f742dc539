#include "files/shard_index.hpp"

#include <set>
#include <string>

#include "files/input_file.hpp"
#include "format/errors.hpp"
#include "format/json_values.hpp"
#include "format/limits.hpp"

namespace widelane::files {

namespace fs = std::filesystem;

bool is_plain_name(std::string_view name) {
  constexpr std::string_view kForbidden("/\\\0", 3);
  constexpr std::size_t kLongest = 255;
  return !name.empty() && name != "." && name != ".." && name.size() <= kLongest &&
         name.find_first_of(kForbidden) == std::string_view::npos;
}

void require_plain_name(std::string_view name) {
  if (is_plain_name(name)) return;
  throw FormatError("the shard name " + in_quotes(name) +
                    " is not a plain file name; shards must lie beside their index");
}

std::vector<fs::path> shards_of(const fs::path& index) {
  const InputFile file(index);
  check_limit("bytes of shard index", file.size(), kMaxJsonBytes);

  std::set<std::string, std::less<>> names;
  bool has_map = false;
  bool in_map = false;
  for_each_json_value(file.read(0, file.size()), [&](const JsonValue& value) {
    if (value.depth == 1) {
      in_map = value.key == "weight_map" && value.type == JsonValue::Type::kObject;
      if (in_map && has_map) throw FormatError("the index has two weight_map objects");
      has_map = has_map || in_map;
    } else if (in_map) {
      if (value.type != JsonValue::Type::kString) {
        throw FormatError("weight_map gives no file name for " + in_quotes(value.key));
      }
      const std::string_view name = value.text.substr(value.text.starts_with("./") ? 2 : 0);
      require_plain_name(name);
      if (!names.contains(name)) names.emplace(name);
      check_limit("members", names.size() + 1, kMaxMembers);
    }
  });
  if (!has_map) throw FormatError("this JSON is not a shard index: it has no weight_map object");

  std::vector<fs::path> shards;
  shards.reserve(names.size());
  for (const std::string& name : names) shards.push_back(index.parent_path() / name);
  return shards;
}

}  // namespace widelane::files
