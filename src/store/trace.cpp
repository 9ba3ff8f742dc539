#include "store/trace.hpp"

#include <algorithm>

#include "core/json.hpp"
#include "format/checksum.hpp"

namespace widelane::storage {
namespace {

constexpr std::size_t kMostTraceBytes = 1 << 30;

Request request_in(const Fields& fields, std::int64_t block_tokens) {
  Request request{fields.number("timestamp") / 1000, fields.count("input_length"), {}};
  if (!fields.has("hash_ids")) fields.refuse("hash_ids", "is missing");
  Id id;
  for (const std::int64_t hash : fields.integers("hash_ids")) {
    id = {scramble(id.low + scramble(hash + 1)), scramble(id.high ^ id.low ^ hash) | 1};
    request.blocks.push_back(id);
  }
  // A trace may omit the id of a last block that is not full.
  const std::int64_t count = std::ssize(request.blocks);
  if (count < request.tokens / block_tokens || count > ceil_div(request.tokens, block_tokens)) {
    fields.refuse("hash_ids", "has " + std::to_string(count) + " blocks for " +
                                  std::to_string(request.tokens) +
                                  " tokens, which does not suit --block-tokens " +
                                  std::to_string(block_tokens));
  }
  return request;
}

}  // namespace

std::vector<Request> read_trace(const std::filesystem::path& path, std::int64_t block_tokens) {
  const std::string text = read_text(path, kMostTraceBytes);
  std::vector<Request> requests;
  for (std::size_t at = 0, number = 1; at < text.size(); ++number) {
    const std::size_t end = std::min(text.find_first_of("\r\n", at), text.size());
    const auto line = std::string_view(text).substr(at, end - at);
    at = end + (text.compare(end, 2, "\r\n") == 0 ? 2 : 1);
    if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
    const std::string place = path.string() + ", line " + std::to_string(number);
    if (line.size() > kMostJsonBytes) throw FormatError(place + " is longer than 16 MiB");
    requests.push_back(request_in(Fields::parse(line, place), block_tokens));
  }
  if (requests.empty()) throw FormatError(path.string() + " holds no requests");
  std::ranges::stable_sort(requests, {}, &Request::seconds);
  return requests;
}

}  // namespace widelane::storage
