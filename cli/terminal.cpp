#include "terminal.hpp"

#include <unistd.h>

#include <array>
#include <cstdio>
#include <iostream>
#include <sstream>
#include <utility>

#include "files/output_file.hpp"

namespace widelane::cli {
namespace {

bool is_harmless(char32_t code) {
  const bool control = code < 0x20 || (code >= 0x7F && code < 0xA0);
  const bool reorders = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  const bool invalid = (code >= 0xD800 && code <= 0xDFFF) || code > 0x10FFFF;
  return !control && !reorders && !invalid;
}

/// The length of the first character, or 0 unless it is harmless and proper UTF-8.
std::size_t harmless_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) return is_harmless(lead) ? 1 : 0;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  char32_t code = lead & (0x7FU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return 0;
    code = code << 6 | (next & 0x3FU);
  }
  constexpr std::array<char32_t, 5> kLowestOfLength{0, 0, 0x80, 0x800, 0x10000};
  return code >= kLowestOfLength.at(length) && is_harmless(code) ? length : 0;
}

}  // namespace

std::string printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown;
  while (!text.empty()) {
    if (const std::size_t length = harmless_length(text); length > 0) {
      shown += text.substr(0, length);
      text.remove_prefix(length);
    } else {
      const auto byte = static_cast<unsigned char>(text.front());
      shown += {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 15]};
      text.remove_prefix(1);
    }
  }
  return shown;
}

void print_lines(std::ostream& out, const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) out << printable(line) << '\n';
}

void show(const Answer& answer, bool as_json, std::ostream& out) {
  if (as_json) {
    out << answer.json << '\n';
  } else {
    print_lines(out, answer.text);
  }
}

void write_text(const std::filesystem::path& path, const std::string& text) {
  files::OutputFile file(path, {.force = true});
  file.write(std::as_bytes(std::span(text)));
  file.commit();
}

std::string two_decimals(double value) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.2f", value);
  return text.data();
}

std::ostream& report_stream(const std::filesystem::path& output) {
  return files::is_standard_output(output) ? std::cerr : std::cout;
}

ProgressLine::ProgressLine(std::string label)
    : label_(std::move(label)), enabled_(isatty(STDERR_FILENO) != 0) {}

ProgressLine::~ProgressLine() {
  if (shown_ >= 0) std::cerr << '\r' << std::string(label_.size() + 5, ' ') << '\r';
}

void ProgressLine::show(double share) {
  const auto percent = static_cast<int>(share * 100);
  if (!enabled_ || percent <= shown_) return;
  shown_ = percent;
  std::cerr << '\r' + label_ + ' ' + std::to_string(percent) + '%';
}

files::Progress ProgressLine::callback() {
  return [this](double share) { show(share); };
}

}  // namespace widelane::cli
