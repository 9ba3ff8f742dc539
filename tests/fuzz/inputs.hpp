// Where the parsers' seeds come from, and where an input is written for a parser that takes a path.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace widelane::fuzzing {

using Bytes = std::vector<std::byte>;
using Seeds = std::function<std::vector<Bytes>()>;

/// A valid input may be large, which only makes a fuzzer slow. The targets skip larger outputs.
inline constexpr std::size_t kMostRestoredBytes = 4 << 20;

std::filesystem::path golden_path(const std::filesystem::path& name);
/// The files below a folder of tests/golden whose paths end with `ending`.
Seeds golden(const char* folder, const char* ending);
Seeds texts(const std::vector<std::string>& texts);
Seeds both(Seeds first, Seeds second);

Bytes contents_of(const std::filesystem::path& path);
Bytes to_bytes(std::string_view text);
std::string to_text(const Bytes& bytes);

/// A folder of this process's own, which is removed when the process exits.
const std::filesystem::path& scratch();
/// Writes a file below scratch(), and returns its path.
std::filesystem::path written(const Bytes& bytes, const std::filesystem::path& name = "input");

}  // namespace widelane::fuzzing
