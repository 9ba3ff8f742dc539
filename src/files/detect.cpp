#include "files/detect.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "files/input_file.hpp"
#include "files/npy.hpp"
#include "files/pack_reader.hpp"
#include "files/plain_archive.hpp"
#include "files/shard_index.hpp"
#include "files/zip_reader.hpp"
#include "format/errors.hpp"

namespace widelane::files {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

constexpr std::uint64_t kProbeBytes = 4096;
constexpr std::string_view kFrameMagic = "WLNF";

bool opens_json_object(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  return first != std::string_view::npos && text[first] == '{';
}

FileKind kind_of(std::string_view start) {
  if (start.empty()) throw FormatError("the file is empty");
  // Read as a safetensors length, each of these is past the limit.
  if (start.starts_with(kPackMagic)) return FileKind::kPack;
  if (start.starts_with(kFrameMagic)) return FileKind::kFrame;
  if (start.starts_with(kNpyMagic)) return FileKind::kNpy;
  if (start.starts_with("PK\5\6")) return FileKind::kNpz;

  // Safetensors has no magic, and the low bytes of its length can pass for '{', "PK" or a pickle.
  if (start.size() >= 8 && start.substr(4, 4) == "\0\0\0\0"sv) return FileKind::kSafetensors;
  if (start.starts_with("PK\3\4")) return FileKind::kNpz;
  if (opens_json_object(start)) return FileKind::kShardIndex;
  // An index with something in front of it, which the JSON parser will point to.
  if (start.find("\"weight_map\"") != std::string_view::npos) return FileKind::kShardIndex;
  // Its length is absurd, which the reader will say.
  if (start.size() > 8 && start[8] == '{') return FileKind::kSafetensors;

  if (start.starts_with("version https://git-lfs")) {
    throw FormatError("this is a Git LFS pointer, not the file itself; run 'git lfs pull'");
  }
  if (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) refuse_pickle();
  if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
    throw FormatError("this is UTF-16 text; a shard index must be saved as UTF-8");
  }
  if (start.size() < 8) throw FormatError("the file is truncated: it is too short for any header");
  throw FormatError("this is not a safetensors, npy or npz file, a shard index, a pack or a frame");
}

/// An index that was found by its name may be anything, such as a Git LFS pointer.
fs::path index_in(const fs::path& folder) {
  fs::path index = find_shard_index(folder);
  within(in_quotes(index.filename().native()), [&] {
    if (detect(index) != FileKind::kShardIndex) throw FormatError("this is not a shard index");
  });
  return index;
}

std::unique_ptr<Archive> open_shards(const fs::path& index) {
  std::vector<fs::path> paths = shards_of(index);
  for (const fs::path& shard : paths) {
    within(in_quotes(shard.filename().native()), [&] {
      const FileKind kind = detect(shard);
      // The reader knows a shard of pytorch_model.bin by its first member, and says what to do.
      if (kind == FileKind::kNpz) ZipReader(shard).next();
      if (kind != FileKind::kSafetensors) throw FormatError("a shard must be a safetensors file");
    });
  }
  require_plain_name(index.filename().native());
  paths.insert(paths.begin(), index);
  return std::make_unique<PlainArchive>(Container::kShards, std::move(paths));
}

}  // namespace

FileKind detect(const fs::path& path) {
  if (fs::is_directory(path)) return FileKind::kShardIndex;
  const InputFile file(path);
  return kind_of(file.read(0, std::min(file.size(), kProbeBytes)));
}

std::unique_ptr<Archive> open_archive(const fs::path& path) {
  switch (detect(path)) {
    case FileKind::kSafetensors:
      return std::make_unique<PlainArchive>(Container::kSafetensors, std::vector{path});
    case FileKind::kNpy:
      return std::make_unique<PlainArchive>(Container::kNpy, std::vector{path});
    case FileKind::kNpz:
      return std::make_unique<ZipReader>(path);
    case FileKind::kShardIndex:
      return open_shards(fs::is_directory(path) ? index_in(path) : path);
    case FileKind::kPack:
      return std::make_unique<PackReader>(path);
    case FileKind::kFrame:
      break;
  }
  throw FormatError("this is a single frame, not a file of tensors; widelane.decode() reads it");
}

void refuse_pickle() {
  throw FormatError(
      "this is a pickle, such as a PyTorch .pt file, which is never loaded here; convert it with "
      "safetensors.torch.save_file(torch.load(path, weights_only=True), 'model.safetensors')");
}

}  // namespace widelane::files
