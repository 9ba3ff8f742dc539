// A key-value server under a pool. Any thread may call, and every call has a deadline.
#pragma once

#include <string>

#include "store/tier.hpp"

namespace widelane::storage {

/// Every key starts so. Those of chunks, and no others, have a part in braces.
inline constexpr std::string_view kKeyStart = "widelane:1:";

class Engine {
 public:
  struct Read {
    std::string key;
    /// Where a value of `bytes` goes. Empty refuses it.
    std::function<std::span<std::byte>(u64 bytes)> room;
    u64 expected_bytes = 0;
  };
  struct Write {
    std::string key;
    std::vector<Bytes> pieces;
  };
  enum class Got { kValue, kAbsent, kRefused };
  using Done = std::function<void(std::size_t index, Got got)>;

  virtual ~Engine() = default;

  [[nodiscard]] virtual std::string place() const = 0;
  virtual u64 capacity() = 0;

  virtual void get(std::span<const Read> reads, ReadProgress& progress, const Done& done) = 0;
  virtual void set(std::span<const Write> writes) = 0;
  /// Returns false, and leaves it, if the key has a value.
  virtual bool set_new(const Write& write) = 0;
  /// Adds to the end of a value that does not expire. Once that is longer than twice `kept` bytes,
  /// its start is cut off, to leave at least `kept`.
  virtual void append(const Write& write, std::size_t kept) = 0;
  /// Puts off their eviction and their expiry.
  virtual void touch(std::span<const std::string> keys) = 0;
  virtual void erase(std::span<const std::string> keys) = 0;
  /// `start` has no character that patterns treat specially. A key may come twice.
  virtual std::vector<std::string> keys_from(const std::string& start) = 0;
};

std::unique_ptr<Tier> pool_tier(std::unique_ptr<Engine> engine);

}  // namespace widelane::storage
