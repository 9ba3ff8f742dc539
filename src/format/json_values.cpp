#include "format/json_values.hpp"

#include <nlohmann/json.hpp>
#include <string>

#include "format/errors.hpp"
#include "format/limits.hpp"

namespace widelane::files {
namespace {

using Type = JsonValue::Type;

class Walker : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit Walker(const std::function<void(const JsonValue&)>& visit) : visit_(visit) {}

  bool null() override { return emit({}); }
  bool boolean(bool /*value*/) override { return emit({}); }
  bool number_integer(number_integer_t /*negative*/) override { return emit({}); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override {
    return emit({});
  }
  bool binary(binary_t& /*value*/) override { return emit({}); }
  bool number_unsigned(number_unsigned_t count) override {
    return emit({.type = Type::kCount, .count = count});
  }
  bool string(string_t& text) override { return emit({.type = Type::kString, .text = text}); }

  bool start_object(std::size_t /*size*/) override { return enter(Type::kObject); }
  bool start_array(std::size_t /*size*/) override { return enter(Type::kArray); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& key) override {
    key_ = key;
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // The message starts with the exception's id, and may end with a token of any length.
    std::string_view cause = error.what();
    if (const auto id_end = cause.find("] "); id_end != std::string_view::npos) {
      cause.remove_prefix(id_end + 2);
    }
    throw FormatError("bad JSON at byte " + std::to_string(position) + ": " +
                      std::string(cause.substr(0, 240)));
  }

 private:
  bool emit(JsonValue value) {
    value.depth = depth_;
    value.key = key_;
    visit_(value);
    key_.clear();
    return true;
  }

  bool enter(Type type) {
    check_limit("levels of nesting", depth_ + 1, kMaxNesting);
    emit({.type = type});
    ++depth_;
    return true;
  }

  bool leave() {
    --depth_;
    return true;
  }

  const std::function<void(const JsonValue&)>& visit_;
  std::string key_;
  int depth_ = 0;
};

}  // namespace

void for_each_json_value(std::string_view json,
                         const std::function<void(const JsonValue&)>& visit) {
  // The parser would take a NUL for the end, and never see what follows it.
  if (const auto nul = json.find('\0'); nul != std::string_view::npos) {
    throw FormatError("bad JSON at byte " + std::to_string(nul + 1) + ": a NUL byte");
  }
  Walker walker(visit);
  nlohmann::json::sax_parse(json.begin(), json.end(), &walker);
}

}  // namespace widelane::files
