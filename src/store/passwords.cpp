#include <algorithm>
#include <array>
#include <cctype>

#include "widelane/pool.hpp"

namespace widelane {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;
constexpr auto kPoolSchemes =
    std::to_array<std::string_view>({"redis", "rediss", "valkey", "valkeys"});

std::size_t end_of_word(std::string_view text, std::size_t at) {
  return std::min(text.find_first_of(" \t\n", at), text.size());
}

/// If a secret starts just after `text[at]`, returns where it ends. Otherwise returns kNowhere.
std::size_t end_of_secret(std::string_view text, std::size_t at) {
  if (text[at] != ':' && text[at] != '=') return kNowhere;
  const std::string_view before = text.substr(0, at);
  const std::string_view word = text.substr(at + 1, end_of_word(text, at) - at - 1);
  if (text[at] == '=' && before.ends_with("password")) return end_of_word(text, at);
  if (text[at] != ':') return kNowhere;
  const bool is_pool = word.starts_with('/') && std::ranges::any_of(kPoolSchemes, [&](auto scheme) {
                         return before.ends_with(scheme);
                       });
  const bool is_login = word.find('@') < word.find('/');
  if (!is_pool && !is_login && !word.starts_with("//")) return kNowhere;
  // A password may contain any character, even a space, so the secret extends to the last @.
  if (const std::size_t last = text.rfind('@'); last != kNowhere && last > at)
    return end_of_word(text, last);
  // A pool's URL without an @ may still hold a password, if its host was left out or cut off. Only
  // a scheme with nothing after it is safe to show.
  if (is_pool && word.find_first_not_of("/,.") != kNowhere) return end_of_word(text, at);
  return kNowhere;
}

}  // namespace

std::string hide_passwords(std::string_view message) {
  std::string folded(message);
  for (char& letter : folded)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  std::string hidden;
  for (std::size_t at = 0; at < message.size(); ++at) {
    hidden += message[at];
    const std::size_t end = end_of_secret(folded, at);
    if (end == kNowhere) continue;
    hidden += "***";
    if (message[end - 1] == '\'') hidden += '\'';
    at = end - 1;
  }
  return hidden;
}

}  // namespace widelane
