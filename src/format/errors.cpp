#include "format/errors.hpp"

#include <cerrno>
#include <system_error>

namespace widelane::files {

std::string in_quotes(std::string_view text) {
  constexpr std::size_t kLongest = 200;
  std::string quoted = "'";
  for (const char c : text.substr(0, kLongest)) {
    // A NUL would end the message that what() returns.
    quoted += c == 0 ? std::string_view("\\x00") : std::string_view(&c, 1);
  }
  return quoted + (text.size() > kLongest ? "...'" : "'");
}

void fail_io(std::string_view action, const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  throw Error("cannot " + std::string(action) + " " + path.string() + ": " + cause);
}

void check_limit(std::string_view what, std::size_t count, std::size_t limit) {
  if (count <= limit) return;
  throw FormatError(std::to_string(count) + " " + std::string(what) + " is above the limit of " +
                    std::to_string(limit));
}

}  // namespace widelane::files
