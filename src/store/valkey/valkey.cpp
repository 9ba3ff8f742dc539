#include "store/valkey/valkey.hpp"

#include <cmath>
#include <cstdlib>
#include <utility>

#include "core/clock.hpp"
#include "store/valkey/cluster.hpp"

namespace widelane::storage {
namespace {

using namespace valkey;

// The volatile-* policies evict only keys that have an expiry. Under them, a URL without a ttl
// gives its keys an expiry of ten years.
constexpr const char* kDistantMilliseconds = "315360000000";

/// Returns a field of a reply to INFO, or an empty string if it is missing.
std::string field_of(const Reply& info, const std::string& name) {
  const std::string_view text = text_of(info.parsed.get());
  const std::size_t at = text.find('\n' + name + ':');
  if (at == std::string_view::npos) return {};
  const std::string_view value = text.substr(at + name.size() + 2);
  return std::string(value.substr(0, value.find('\r')));
}

class Valkey final : public PoolBackend {
 public:
  Valkey(std::string_view url, double timeout) : cluster_(Address::parse(url), timeout) {
    const double ttl = cluster_.address().ttl_seconds;
    if (ttl > 0) milliseconds_ = std::to_string(std::llround(ttl * 1000));
  }

  [[nodiscard]] std::string place() const override {
    return cluster_.address().seeds.front().name();
  }

  u64 capacity() override {
    u64 total = 0;
    for (const Node& node : cluster_.masters()) {
      const std::string bytes = field_of(cluster_.call(node, {{"INFO", "memory"}}), "maxmemory");
      total += std::strtoull(bytes.c_str(), nullptr, 10);
    }
    return total;
  }

  void get(std::span<const Read> reads, ReadProgress& progress, const OnRead& on_read) override {
    std::vector<Command> commands;
    for (const Read& read : reads) commands.push_back({{"GET", read.key}, nullptr, &read});
    const auto on_reply = [&](std::size_t i, const Reply& reply) {
      on_read(i, reply.parsed        ? Outcome::kAbsent
                 : reply.was_refused ? Outcome::kRefused
                                     : Outcome::kValue);
    };
    cluster_.run(commands, on_reply, &progress);
  }

  void set(std::span<const Write> writes) override {
    retry_if_full([&] {
      std::vector<Command> commands;
      for (const Write& write : writes) commands.push_back(setting(write));
      run(commands);
    });
  }

  bool set_new(const Write& write) override {
    Reply reply;
    retry_if_full([&] {
      Command command = setting(write);
      command.words.emplace_back("NX");
      reply = ask(command);
    });
    return reply.is(REDIS_REPLY_STATUS);
  }

  void append(const Write& write, std::size_t kept) override {
    Reply length;
    retry_if_full([&] { length = ask({{"APPEND", write.key}, &write.pieces}); });
    if (!length.parsed || std::cmp_less_equal(length.parsed->integer, 2 * kept)) return;
    const Reply end = ask({{"GETRANGE", write.key, '-' + std::to_string(kept), "-1"}});
    ask({{"SET", write.key, std::string(text_of(end.parsed.get()))}});
  }

  void touch(std::span<const std::string> keys) override {
    if (keys.empty()) return;
    const bool renews = !milliseconds_.empty() || evicts() == Evicts::kSoonestToExpire;
    std::vector<Command> commands;
    for (const std::string& key : keys)
      commands.push_back(renews ? Command{{"PEXPIRE", key, lifetime()}} : Command{{"TOUCH", key}});
    run(commands);
  }

  void erase(std::span<const std::string> keys) override {
    std::vector<Command> commands;
    for (const std::string& key : keys) commands.push_back({{"DEL", key}});
    run(commands);
  }

  std::vector<std::string> keys_from(const std::string& start) override {
    std::vector<std::string> keys;
    scan(start + '*', [&](const std::vector<std::string>& page) {
      keys.insert(keys.end(), page.begin(), page.end());
      return true;
    });
    return keys;
  }

 private:
  /// Which keys the servers evict, according to their maxmemory-policy.
  enum class Evicts { kNotAsked, kRegardlessOfExpiry, kOnlyExpiring, kSoonestToExpire };

  /// Runs SCAN on each primary, and passes each page of keys to `visit`. If that returns false, the
  /// scan moves on to the next node.
  void scan(const std::string& pattern,
            const std::function<bool(const std::vector<std::string>&)>& visit) {
    for (const Node& node : cluster_.masters()) {
      std::string cursor = "0";
      do {
        const Reply reply =
            cluster_.call(node, {{"SCAN", cursor, "MATCH", pattern, "COUNT", "4096"}});
        const auto fields = items_of(reply.parsed.get());
        if (fields.size() != 2)
          throw Error(node.name() + ": it does not answer SCAN as Valkey does");
        cursor = text_of(fields[0]);
        std::vector<std::string> page;
        for (const redisReply* key : items_of(fields[1])) page.emplace_back(text_of(key));
        if (!visit(page)) break;
      } while (cursor != "0");
    }
  }

  Evicts evicts() {
    if (evicts_ == Evicts::kNotAsked) learn_policy(false);
    return evicts_;
  }

  /// Reads the eviction policy. Under a volatile-* policy, chunks that were written without an
  /// expiry could never be evicted, so they are given one. Unless the pool `is_full`, the scan for
  /// such chunks stops at the first page that has none.
  void learn_policy(bool is_full) {
    Evicts found = Evicts::kRegardlessOfExpiry;
    try {
      for (const Node& node : cluster_.masters()) {
        const auto policy = field_of(cluster_.call(node, {{"INFO", "memory"}}), "maxmemory_policy");
        if (policy == "volatile-ttl") {
          found = Evicts::kSoonestToExpire;
        } else if (policy != "noeviction" && !policy.starts_with("allkeys-")) {
          found = std::max(found, Evicts::kOnlyExpiring);
        }
      }
      if (found != Evicts::kRegardlessOfExpiry) add_expiries(is_full);
    } catch (const ErrorReply&) {
      // ACLs may forbid INFO or SCAN. Keys then get an expiry, which is harmless under any policy.
      found = std::max(found, Evicts::kOnlyExpiring);
    }
    evicts_ = found;
  }

  void add_expiries(bool is_thorough) {
    // If other programs' keys fill the pool, every write ends up here. Thorough scans are therefore
    // rate-limited to about a tenth of the time.
    const double start = now();
    if (start < next_search_) return;
    scan(std::string(kPoolKeyPrefix) + "*{*}*", [&](const std::vector<std::string>& keys) {
      std::vector<Command> questions;
      std::vector<Command> expiries;
      questions.reserve(keys.size());
      for (const std::string& key : keys) questions.push_back({{"PTTL", key}});
      cluster_.run(questions, [&](std::size_t i, const Reply& reply) {
        if (reply.is(REDIS_REPLY_INTEGER) && reply.parsed->integer == -1)
          expiries.push_back({{"PEXPIRE", keys[i], kDistantMilliseconds}});
      });
      run(expiries);
      return is_thorough || !expiries.empty();
    });
    if (is_thorough) next_search_ = now() + 10 * (now() - start);
  }

  /// Runs `write`. An OOM reply may mean that the policy has changed, or that the pool holds chunks
  /// without an expiry. So the policy is read again, and under a volatile-* one the write is
  /// retried once.
  void retry_if_full(const std::function<void()>& write) {
    try {
      return write();
    } catch (const ErrorReply& error) {
      if (error.code() != "OOM") throw;
      learn_policy(true);
      if (evicts_ == Evicts::kRegardlessOfExpiry) throw;
    }
    write();
  }

  [[nodiscard]] std::string lifetime() const {
    return milliseconds_.empty() ? kDistantMilliseconds : milliseconds_;
  }

  [[nodiscard]] Command setting(const Write& write) {
    Command command{{"SET", write.key}, &write.pieces};
    if (evicts() != Evicts::kRegardlessOfExpiry || !milliseconds_.empty())
      command.words.insert(command.words.end(), {"PX", lifetime()});
    return command;
  }

  Reply ask(const Command& command) {
    Reply answer;
    cluster_.run({&command, 1}, [&](std::size_t, const Reply& reply) { answer = reply; });
    return answer;
  }

  void run(std::span<const Command> commands) {
    cluster_.run(commands, [](std::size_t, const Reply&) {});
  }

  Cluster cluster_;
  /// The URL's ttl in milliseconds, or empty if it has none.
  std::string milliseconds_;
  std::atomic<Evicts> evicts_{Evicts::kNotAsked};
  std::atomic<double> next_search_{0};
};

}  // namespace

std::unique_ptr<PoolBackend> valkey_backend(std::string_view url, double timeout) {
  return std::make_unique<Valkey>(url, timeout);
}

}  // namespace widelane::storage
