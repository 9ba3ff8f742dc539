// The errors of code that reads files, and helpers for their messages.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

#include "widelane/error.hpp"

namespace widelane::files {

/// The request is wrong, rather than the data.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// Text from a file, in quotes, and shortened so that it cannot flood a message.
std::string in_quotes(std::string_view text);

/// Throws an Error of the form "cannot ACTION PATH: what errno says".
[[noreturn]] void fail_io(std::string_view action, const std::filesystem::path& path);

/// Throws a FormatError if `count` of `what` is more than `limit`.
void check_limit(std::string_view what, std::size_t count, std::size_t limit);

/// Runs `work`, and puts `place`, unless it is empty, in front of any FormatError's message.
template <class Work>
auto within(const std::string& place, Work&& work) {
  try {
    return work();
  } catch (const FormatError& error) {
    if (place.empty()) throw;
    throw FormatError(place + ": " + error.what());
  }
}

}  // namespace widelane::files
