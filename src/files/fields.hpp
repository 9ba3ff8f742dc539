// Little-endian fields, as zip files and packs have them.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

#include "widelane/error.hpp"

namespace widelane::files {

static_assert(std::endian::native == std::endian::little);

inline std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

inline std::span<std::byte> writable_bytes_of(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}

class FieldReader {
 public:
  explicit FieldReader(std::string_view bytes) : rest_(bytes) {}
  explicit FieldReader(std::string&&) = delete;

  std::uint8_t u8() { return number<std::uint8_t>(); }
  std::uint16_t u16() { return number<std::uint16_t>(); }
  std::uint32_t u32() { return number<std::uint32_t>(); }
  std::uint64_t u64() { return number<std::uint64_t>(); }

  std::string_view take(std::size_t count) {
    if (count > rest_.size()) throw FormatError("a record is too short for its fields");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  template <class T>
  T number() {
    T value = 0;
    const std::string_view field = take(sizeof value);
    std::memcpy(&value, field.data(), field.size());
    return value;
  }

  std::string_view rest_;
};

/// Appends fields to a string. A value that is too wide for its field is cut to its low bytes.
class FieldWriter {
 public:
  FieldWriter& u8(std::uint64_t value) { return number(value, 1); }
  FieldWriter& u16(std::uint64_t value) { return number(value, 2); }
  FieldWriter& u32(std::uint64_t value) { return number(value, 4); }
  FieldWriter& u64(std::uint64_t value) { return number(value, 8); }

  FieldWriter& text(std::string_view text) {
    bytes_ += text;
    return *this;
  }

  [[nodiscard]] const std::string& str() const { return bytes_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_of(bytes_); }

 private:
  FieldWriter& number(std::uint64_t value, int width) {
    for (int i = 0; i < width; ++i) bytes_.push_back(static_cast<char>(value >> (8 * i)));
    return *this;
  }

  std::string bytes_;
};

}  // namespace widelane::files
