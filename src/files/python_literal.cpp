#include "files/python_literal.hpp"

#include <algorithm>
#include <charconv>
#include <utility>

#include "format/errors.hpp"
#include "format/limits.hpp"

namespace widelane::files {
namespace {

using Type = Literal::Type;

class Parser {
 public:
  explicit Parser(std::string_view source) : source_(source) {}

  Literal whole() {
    Literal literal = value(0);
    skip_space();
    if (at_ != source_.size()) fail("the end of the header");
    return literal;
  }

 private:
  Literal value(int depth) {
    if (accept("{")) return collection(Type::kDict, "}", depth + 1);
    if (accept("[")) return collection(Type::kSequence, "]", depth + 1);
    if (accept("(")) return collection(Type::kSequence, ")", depth + 1);
    if (accept("True")) return {.type = Type::kBool, .number = 1};
    if (accept("False")) return {.type = Type::kBool};
    if (accept("None")) return {};
    const bool prefixed = accept("u") || accept("b");
    if (accept("'")) return string('\'');
    if (accept("\"")) return string('"');
    if (prefixed) fail("a string");
    return integer();
  }

  Literal collection(Type type, std::string_view closer, int depth) {
    check_limit("levels of nesting", depth, kMaxNesting);
    Literal literal{.type = type};
    while (!accept(closer)) {
      literal.items.push_back(value(depth));
      if (type == Type::kDict) {
        if (!accept(":")) fail("':'");
        literal.items.push_back(value(depth));
      }
      if (accept(",")) continue;
      if (!accept(closer)) fail("',' or " + in_quotes(closer));
      // Without a comma, parentheses only group.
      if (closer == ")" && literal.items.size() == 1) return std::move(literal.items.front());
      break;
    }
    return literal;
  }

  Literal string(char quote) {
    const std::size_t start = at_;
    while (at_ < source_.size() && source_[at_] != quote) at_ += source_[at_] == '\\' ? 2 : 1;
    if (at_ >= source_.size()) fail("a closing quote");
    ++at_;
    return {.type = Type::kString, .text = std::string(source_.substr(start, at_ - 1 - start))};
  }

  Literal integer() {
    Literal literal{.type = Type::kInteger};
    const auto [end, error] =
        std::from_chars(source_.data() + at_, source_.data() + source_.size(), literal.number);
    if (error == std::errc::result_out_of_range) {
      throw FormatError("a number in the npy header overflows 64 bits");
    }
    if (error != std::errc{}) fail("a value");
    at_ = static_cast<std::size_t>(end - source_.data());
    accept("L");  // Python 2 marked long integers.
    return literal;
  }

  void skip_space() { at_ = std::min(source_.find_first_not_of(" \t\r\n", at_), source_.size()); }

  bool accept(std::string_view token) {
    skip_space();
    if (!source_.substr(at_).starts_with(token)) return false;
    at_ += token.size();
    return true;
  }

  [[noreturn]] void fail(const std::string& expected) const {
    throw FormatError("the npy header is not a Python literal: expected " + expected + " at byte " +
                      std::to_string(at_));
  }

  std::string_view source_;
  std::size_t at_ = 0;
};

}  // namespace

Literal parse_literal(std::string_view source) { return Parser(source).whole(); }

}  // namespace widelane::files
