// The interface between a Store and a key-value server. Implement PoolBackend, and return it from
// StoreOptions::open_pool, to keep chunks on a kind of server that Widelane has no client for.
// docs/store.md has an example, and docs/store-format.md the keys and values.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "widelane/tensor.hpp"

namespace widelane {

/// Every key that a store uses starts with this. The keys of chunks, and no others, also have a
/// part in braces, which is the same in all the keys of one chunk.
inline constexpr std::string_view kPoolKeyPrefix = "widelane:1:";

/// Shared between a read and the load that waits for it.
struct ReadProgress {
  /// The device on which the values will be decoded.
  Device destination{};
  /// The reader adds bytes as they arrive. The load measures the link by them, and so decides how
  /// much to recompute.
  std::atomic<std::uint64_t> received{0};
  /// Set once the load no longer needs the values. The read should then return or throw soon.
  std::atomic<bool> is_cancelled{false};
};

/// A client of a key-value server. The store splits chunks into values of at most 4,000,000 bytes
/// and checks what it reads, so the server may evict any key at any time.
///
/// Several threads call at once. A call reports a failure by throwing Error, which the store counts
/// and treats as a miss or a lost write. No call may wait for a silent server beyond the store's
/// timeout, and one that waits should call check_interrupt() of interrupt.hpp meanwhile.
class WIDELANE_API PoolBackend {
 public:
  struct Read {
    std::string key;
    /// Given the size of the key's value, returns the host memory to receive it into. An empty
    /// result refuses the value, whose size is not the one that was expected.
    std::function<std::span<std::byte>(std::uint64_t bytes)> buffer_for;
    /// A hint for limiting the bytes in flight. It is 0 for small values.
    std::uint64_t expected_bytes = 0;
  };

  struct Write {
    std::string key;
    /// The value, as a gather list. The memory is valid only during the call.
    std::vector<std::span<const std::byte>> pieces;
  };

  enum class Outcome {
    kValue,    ///< The value is in the buffer.
    kAbsent,   ///< The key has no value.
    kRefused,  ///< `buffer_for` refused the value.
  };
  using OnRead = std::function<void(std::size_t index, Outcome outcome)>;

  virtual ~PoolBackend() = default;

  /// The server's address for messages and Store::stats(). It must not contain a password.
  [[nodiscard]] virtual std::string place() const = 0;
  /// The server's capacity in bytes, or 0 if it is not known.
  virtual std::uint64_t capacity() = 0;

  /// Reads the keys, and calls `on_read` with the index of each as soon as it is complete. Both
  /// callbacks must be called on the calling thread, and without a lock that other methods need,
  /// because `on_read` may block or call erase().
  virtual void get(std::span<const Read> reads, ReadProgress& progress, const OnRead& on_read) = 0;
  /// Sets each key, replacing any value that it has.
  virtual void set(std::span<const Write> writes) = 0;
  /// Atomically sets the key if it has no value. Returns whether it did.
  virtual bool set_new(const Write& write) = 0;
  /// Appends to a value, which is created if need be and must not expire. Once it is longer than
  /// twice `kept` bytes, its start is cut off so that at least `kept` bytes remain.
  virtual void append(const Write& write, std::size_t kept) = 0;
  /// Marks the keys as used, in this order, to delay their eviction and expiry. Some may be absent.
  virtual void touch(std::span<const std::string> keys) = 0;
  /// Removes the keys. Some may be absent.
  virtual void erase(std::span<const std::string> keys) = 0;
  /// Lists the keys that begin with `start`, which has no character that is special in a glob
  /// pattern. The result may repeat a key.
  virtual std::vector<std::string> keys_from(const std::string& start) = 0;
};

/// Replaces whatever looks like a pool's URL or a login with "***". Use it on a message that may
/// quote a URL which was mistyped or given in the wrong place.
WIDELANE_API std::string hide_passwords(std::string_view message);

}  // namespace widelane
