#include "store/keys.hpp"

#include <algorithm>
#include <memory>
#include <numeric>

#include "format/kv_frame.hpp"
#include "store/openssl.hpp"

namespace widelane::storage {
namespace {

// These marks separate other data from tokens in the hash. Token ids are below 2^31, so they cannot
// collide.
constexpr u32 kMediaMark = 0xFFFFFFFF;
constexpr u32 kPositionMark = 0xFFFFFFFE;
constexpr u32 kStateMark = 0xFFFFFFFD;
constexpr u32 kNoteMark = 0xFFFFFFFC;

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string counted(std::string_view text) { return bytes_of<u64>(text.size()).append(text); }

std::string field(std::string_view name, std::string_view value) {
  return counted(name) + counted(value);
}

void require(bool has_worked) {
  if (!has_worked) throw Error("OpenSSL cannot compute SHA-256");
}

const EVP_MD* sha256() {
  static const EVP_MD* const kMethod = openssl().EVP_MD_fetch(nullptr, "SHA256", nullptr);
  return kMethod;
}

Digest digest_of(std::string_view text) {
  Digest digest{};
  require(openssl().EVP_Digest(text.data(), text.size(), digest.data(), nullptr, sha256(),
                               nullptr) == 1);
  return digest;
}

}  // namespace

u64 model_tag(std::string_view model) { return Id::of(digest_of(field("model", model))).low; }
u64 tenant_tag(std::string_view tenant) { return Id::of(digest_of(field("tenant", tenant))).low; }

std::int64_t checked_chunk_tokens(std::int64_t tokens) {
  if (tokens < 16 || tokens > 65536) throw Error("chunk_tokens must be from 16 to 65536");
  return tokens;
}

class Chain::Hash {
 public:
  Hash() { require(own_ && openssl().EVP_DigestInit_ex(own_.get(), sha256(), nullptr) == 1); }

  void add(const void* data, std::size_t bytes) {
    require(openssl().EVP_DigestUpdate(own_.get(), data, bytes) == 1);
  }

  /// Returns the digest of the input so far. It finalises a copy, so more input can be added
  /// afterwards.
  [[nodiscard]] Digest so_far(bool has_state) const {
    Digest digest{};
    require(spare_ && openssl().EVP_MD_CTX_copy_ex(spare_.get(), own_.get()) == 1 &&
            openssl().EVP_DigestUpdate(spare_.get(), &kStateMark,
                                       has_state ? sizeof kStateMark : 0) == 1 &&
            openssl().EVP_DigestFinal_ex(spare_.get(), digest.data(), nullptr) == 1);
    return digest;
  }

 private:
  using Context = std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)>;
  Context own_{openssl().EVP_MD_CTX_new(), openssl().EVP_MD_CTX_free};
  Context spare_{openssl().EVP_MD_CTX_new(), openssl().EVP_MD_CTX_free};
};

Chain::Chain(const Prefix& prefix, const StoreOptions& options)
    : size_(prefix.chunk_tokens == 0 ? options.chunk_tokens
                                     : checked_chunk_tokens(prefix.chunk_tokens)),
      step_(prefix.block_tokens),
      has_state_(prefix.has_state),
      owner_{model_tag(prefix.model), tenant_tag(prefix.tenant)},
      tokens_(prefix.tokens.begin(), prefix.tokens.end()) {
  const std::int64_t count = std::ssize(tokens_);
  if (prefix.model.empty()) throw Error("a prefix must name its model");
  if (step_ < 1 || size_ % step_ != 0)
    throw Error("chunk_tokens must be a multiple of the tokens in a block");
  if (count > kMaxKvTokens) throw Error("a prefix has at most 2^24 tokens");
  if (std::reduce(prefix.tokens.begin(), prefix.tokens.end(), std::int64_t{0}, std::bit_or()) >>
          31 !=
      0) {
    const auto [least, most] = std::ranges::minmax(prefix.tokens);
    throw Error("the token id " + std::to_string(least < 0 ? least : most) +
                " is not from 0 to 2^31 - 1");
  }
  if (!prefix.positions.empty() && prefix.positions.size() != tokens_.size()) {
    throw Error("a prefix needs a position for each token, or none");
  }
  for (std::int64_t i = 0; i < std::ssize(prefix.positions); ++i) {
    const auto position = static_cast<u64>(prefix.positions[i]);
    if (position == (i == 0 ? 0 : static_cast<u64>(prefix.positions[i - 1]) + 1)) continue;
    marks_.emplace_back(i, bytes_of(kPositionMark) + bytes_of(position));
  }
  for (const auto& [token, digest] : prefix.media) {
    if (token < 0) throw Error("media cannot start before the first token");
    marks_.emplace_back(token, bytes_of(kMediaMark) + counted(digest));
  }
  std::ranges::stable_sort(marks_, {}, [](const auto& mark) { return mark.first; });

  const auto& profile = options.coding.profile;
  root_ = digest_of(field("widelane store", "1") + field("model", prefix.model) +
                    field("layout", prefix.layout) + field("adapter", prefix.adapter) +
                    field("tenant", prefix.tenant) + field("codec", options.coding.codec.spec()) +
                    field("profile", profile ? in_hex(profile->fingerprint()) : "") +
                    field("chunk", std::to_string(size_)) + field("state", has_state_ ? "1" : "0"));
  for (std::int64_t last = size_; last <= count; last += size_) {
    Hash hash = after(full_.size());
    add(hash, {last - size_, last});
    full_.push_back(make_key(full_.size(), hash.so_far(false), last, false));
  }
}

Chain::Hash Chain::after(std::size_t chunks) const {
  Hash hash;
  hash.add((chunks == 0 ? root_ : full_[chunks - 1].label.digest).data(), sizeof(Digest));
  return hash;
}

void Chain::add(Hash& hash, TokenRange range) const {
  auto mark = std::ranges::lower_bound(marks_, range.first, {},
                                       [](const auto& each) { return each.first; });
  for (; mark != marks_.end() && mark->first < range.last; ++mark) {
    hash.add(tokens_.data() + range.first, sizeof(u32) * (mark->first - range.first));
    hash.add(mark->second.data(), mark->second.size());
    range.first = mark->first;
  }
  hash.add(tokens_.data() + range.first, sizeof(u32) * range.size());
}

ChunkKey Chain::make_key(std::size_t chunks, const Digest& digest, std::int64_t last,
                         bool has_state) const {
  const Id parent = chunks == 0 ? Id{} : full_[chunks - 1].label.id();
  const TokenRange range{static_cast<std::int64_t>(chunks) * size_, last};
  return {{digest, parent, owner_}, range, has_state, has_state || range.size() < size_};
}

std::vector<ChunkKey> Chain::endings(std::size_t chunks, std::int64_t most) const {
  const std::int64_t first = static_cast<std::int64_t>(chunks) * size_;
  most = std::min({most, std::ssize(tokens_), first + size_ - (has_state_ ? 0 : 1)});
  std::vector<ChunkKey> keys;
  Hash hash = after(chunks);
  for (std::int64_t last = first + step_; last <= most; last += step_) {
    add(hash, {last - step_, last});
    keys.push_back(make_key(chunks, hash.so_far(has_state_), last, has_state_));
  }
  return keys;
}

std::vector<ChunkKey> Chain::whole() const {
  std::vector<ChunkKey> keys = full_;
  const std::int64_t count = std::ssize(tokens_);
  if (has_state_ && count > 0 && count % size_ == 0) keys.pop_back();
  if (const std::int64_t first = std::ssize(keys) * size_; first < count) {
    Hash hash = after(keys.size());
    add(hash, {first, count});
    keys.push_back(make_key(keys.size(), hash.so_far(has_state_), count, has_state_));
  }
  return keys;
}

Label Chain::note() const {
  Hash hash = after(0);
  add(hash, {0, std::ssize(tokens_)});
  hash.add(&kNoteMark, sizeof kNoteMark);
  Digest digest = hash.so_far(false);
  store(&digest[offsetof(Id, high)], Id::kNote);
  return {digest, {}, owner_};
}

}  // namespace widelane::storage
