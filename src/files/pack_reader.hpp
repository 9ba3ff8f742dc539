// The members that a pack was made from, decoded one record at a time as they are read.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "files/archive.hpp"
#include "files/input_file.hpp"
#include "files/pack_record.hpp"
#include "widelane/codec.hpp"

namespace widelane::files {

class PackReader : public Archive {
 public:
  explicit PackReader(const std::filesystem::path& path);

  /// Returns no member only after it has checked the end of the pack. The names of shards, and
  /// the paths of a folder's files, are distinct and safe to write to.
  std::optional<Member> next() override;
  void read(std::span<std::byte> into) override;
  /// Checks only the heads of the records that it skips entirely.
  void skip(std::uint64_t count) override;

  /// The codec that was asked for.
  [[nodiscard]] const Codec& codec() const { return codec_; }
  [[nodiscard]] std::uint64_t size() const { return file_.size(); }
  /// The current member's records, as far as they have been read or skipped.
  [[nodiscard]] const std::vector<ContentRecord>& records() const { return records_; }
  /// The name of the encoder that wrote the first `video` frame, once that has been read or
  /// skipped.
  [[nodiscard]] const std::string& video_encoder() const { return video_encoder_; }

 private:
  void read_start();
  Member read_member();
  void read_end() const;

  void next_head();
  void next_content_head();
  const std::string& read_payload();
  void decode_content();
  [[nodiscard]] std::string place() const { return record_at(head_offset_); }

  InputFile file_;
  std::uint32_t version_;
  HeadChain chain_;
  Codec codec_;
  std::string video_encoder_;
  RecordHead head_;
  std::uint64_t head_offset_ = 0;
  std::uint64_t next_offset_ = kPreambleBytes;

  std::size_t members_ = 0;
  std::set<std::string> file_names_;
  /// The bytes of the current member that lie in records not yet reached.
  std::uint64_t ahead_ = 0;
  std::vector<ContentRecord> records_;

  std::string payload_;
  std::vector<std::byte> content_;
  std::span<const std::byte> unread_;
};

}  // namespace widelane::files
