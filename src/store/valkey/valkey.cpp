#include "store/valkey/valkey.hpp"

#include <cmath>
#include <cstdlib>

#include "store/valkey/cluster.hpp"

namespace widelane::storage {
namespace {

using namespace valkey;

class Valkey final : public Engine {
 public:
  Valkey(std::string_view url, double timeout) : cluster_(Address::parse(url), timeout) {
    const double ttl = cluster_.address().ttl_seconds;
    if (ttl > 0) milliseconds_ = std::to_string(std::llround(ttl * 1000));
  }

  [[nodiscard]] std::string place() const override {
    return cluster_.address().seeds.front().name();
  }

  u64 capacity() override {
    constexpr std::string_view kField = "\nmaxmemory:";
    u64 total = 0;
    for (const Node& node : cluster_.masters()) {
      const std::string info(text_of(cluster_.call(node, {{"INFO", "memory"}}).parsed.get()));
      const std::size_t at = info.find(kField);
      if (at != std::string::npos) total += std::strtoull(&info[at + kField.size()], nullptr, 10);
    }
    return total;
  }

  void get(std::span<const Read> reads, Transfer& transfer, const Done& done) override {
    std::vector<Command> commands;
    for (const Read& read : reads) commands.push_back({{"GET", read.key}, nullptr, &read});
    const auto on_reply = [&](std::size_t i, const Reply& reply) {
      done(i, reply.parsed ? Got::kAbsent : reply.was_refused ? Got::kRefused : Got::kValue);
    };
    cluster_.run(commands, on_reply, &transfer);
  }

  void set(std::span<const Write> writes) override {
    std::vector<Command> commands;
    for (const Write& write : writes) commands.push_back(setting(write));
    run(commands);
  }

  bool set_new(const Write& write) override {
    Command command = setting(write);
    command.words.emplace_back("NX");
    bool is_new = false;
    cluster_.run({&command, 1},
                 [&](std::size_t, const Reply& reply) { is_new = reply.is(REDIS_REPLY_STATUS); });
    return is_new;
  }

  void touch(std::span<const std::string> keys) override {
    std::vector<Command> commands;
    for (const std::string& key : keys) {
      commands.push_back(milliseconds_.empty() ? Command{{"TOUCH", key}}
                                               : Command{{"PEXPIRE", key, milliseconds_}});
    }
    run(commands);
  }

  void erase(std::span<const std::string> keys) override {
    std::vector<Command> commands;
    for (const std::string& key : keys) commands.push_back({{"DEL", key}});
    run(commands);
  }

  std::vector<std::string> keys_from(const std::string& start) override {
    std::vector<std::string> keys;
    for (const Node& node : cluster_.masters()) {
      std::string cursor = "0";
      do {
        const Reply reply =
            cluster_.call(node, {{"SCAN", cursor, "MATCH", start + '*', "COUNT", "4096"}});
        const auto fields = items_of(reply.parsed.get());
        if (fields.size() != 2)
          throw Error(node.name() + ": it does not answer SCAN as Valkey does");
        cursor = text_of(fields[0]);
        for (const redisReply* key : items_of(fields[1])) keys.emplace_back(text_of(key));
      } while (cursor != "0");
    }
    return keys;
  }

 private:
  [[nodiscard]] Command setting(const Write& write) const {
    Command command{{"SET", write.key}, &write.pieces};
    if (!milliseconds_.empty()) command.words.insert(command.words.end(), {"PX", milliseconds_});
    return command;
  }

  void run(std::span<const Command> commands) {
    cluster_.run(commands, [](std::size_t, const Reply&) {});
  }

  Cluster cluster_;
  /// Empty if values do not expire.
  std::string milliseconds_;
};

}  // namespace

std::unique_ptr<Engine> valkey_engine(std::string_view url, double timeout) {
  return std::make_unique<Valkey>(url, timeout);
}

}  // namespace widelane::storage
