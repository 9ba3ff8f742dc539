// Parses a pool's URL. No error message quotes any part of it, since a mistyped password could be
// anywhere in it.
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
  /// The nodes that the URL names: one server, or several of a cluster or of a primary and its
  /// replicas.
  std::vector<Node> seeds;
  int database = 0;
  /// How long a key lives after its last use. With 0, keys do not expire.
  double ttl_seconds = 0;
  std::string ca;
  std::string certificate;
  std::string key;

  /// SCHEME://[[USER]:PASSWORD@]HOST[:PORT][,HOST[:PORT]...][/DB][?ttl=1h&ca=FILE&cert=FILE&key=FILE]
  static Address parse(std::string_view url);
};

/// Parses "HOST", "HOST:PORT" or "[IPV6]:PORT".
Node parse_node(std::string_view text);

}  // namespace widelane::storage::valkey
