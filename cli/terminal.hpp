// Text for people.
#pragma once

#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <string>
#include <string_view>

#include "files/archive.hpp"
#include "widelane/plan.hpp"

namespace widelane::cli {

/// Shows control characters, marks that reorder text, and bytes that are not UTF-8 as \xNN, so that
/// a name from a file cannot drive the terminal or forge a line.
std::string printable(std::string_view text);

/// Prints each line through printable().
void print_lines(std::ostream& out, const std::string& text);

/// Prints the answer's JSON or its text.
void show(const Answer& answer, bool as_json, std::ostream& out);

/// Replaces the file atomically. The caller has checked that it may be overwritten.
void write_text(const std::filesystem::path& path, const std::string& text);

/// A number with two decimals.
std::string two_decimals(double value);

/// Standard output; or standard error, if standard output is where `output` is being written.
std::ostream& report_stream(const std::filesystem::path& output);

/// A percentage on standard error, if that is a terminal. The destructor erases it.
class ProgressLine {
 public:
  explicit ProgressLine(std::string label);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  /// `share` runs from 0 to 1.
  void show(double share);
  /// Calls show(), and must not outlive this object.
  files::Progress callback();

 private:
  std::string label_;
  bool enabled_;
  int shown_ = -1;
};

}  // namespace widelane::cli
