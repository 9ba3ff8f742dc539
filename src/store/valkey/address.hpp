// A pool's URL. No message here repeats any of it, since a mistyped password could be anywhere.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace widelane::storage::valkey {

struct Node {
  std::string host;
  int port = 6379;

  [[nodiscard]] std::string name() const;
  auto operator<=>(const Node&) const = default;
};

struct Address {
  bool uses_tls = false;
  std::string user;
  std::string password;
  /// Several, of a cluster.
  std::vector<Node> seeds;
  int database = 0;
  /// 0 never expires.
  double ttl_seconds = 0;
  std::string ca;
  std::string certificate;
  std::string key;

  /// SCHEME://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][/DB][?ttl=1h&ca=FILE&cert=FILE&key=FILE]
  static Address parse(std::string_view url);
};

/// "HOST", "HOST:PORT" or "[IPV6]:PORT".
Node parse_node(std::string_view text);

}  // namespace widelane::storage::valkey
