#include "parsers.hpp"

#include <array>
#include <map>
#include <numeric>

#include "codec/calibrated/binding.hpp"
#include "core/dtype.hpp"
#include "core/inside.hpp"
#include "files/packing.hpp"
#include "kit/buffer.hpp"
#include "store/chunk.hpp"
#include "store/clear_log.hpp"
#include "store/valkey/address.hpp"
#include "widelane/files.hpp"
#include "widelane/widelane.hpp"

namespace widelane::fuzzing {
namespace {

namespace fs = std::filesystem;

Bytes restore(const Frame& frame, Device device) {
  const FrameInfo& info = frame.info();
  if (size_of(info.dtype, info.shape) > kMostRestoredBytes) return {};
  const bench::Buffer tensor(device, size_of(info.dtype, info.shape));
  decode(frame, {tensor.data(), info.dtype, info.shape, device});
  return tensor.read();
}

/// A cache with the layers that a profile describes.
class Cache {
 public:
  Cache(const Profile& profile, DType dtype, std::int64_t tokens, Device device = {})
      : ids_(tokens) {
    std::iota(ids_.begin(), ids_.end(), 0);
    std::map<int, Shape> shapes;
    for (const ProfileGroup& group : Inside::of(profile).contents.groups) {
      for (const int layer : group.layers)
        shapes[layer] = {group.first_head + group.heads, tokens, group.head_size};
    }
    for (const auto& [layer, shape] : shapes) {
      if (size_of(dtype, shape) * shapes.size() > kMostRestoredBytes)
        throw Error("it is too large to try");
      std::array<TensorView, 2> sides;
      for (TensorView& side : sides) {
        Bytes bytes(size_of(dtype, shape));
        for (std::size_t i = 0; i < bytes.size(); ++i)
          bytes[i] = std::byte(i % 2 == 1 ? 0x3F : i * 37);
        side = {memory_.emplace_back(device, bytes).data(), dtype, shape, device};
      }
      layers.push_back({layer, sides[0], sides[1]});
    }
  }

  [[nodiscard]] KvFrame coded(const Profile& profile, const char* spec) const {
    return encode_kv(profile, Codec::parse(spec), layers, {ids_, ids_, true});
  }

  std::vector<KvLayer> layers;

 private:
  std::vector<std::int64_t> ids_;
  std::vector<bench::Buffer> memory_;
};

const std::array<Profile, 2>& golden_profiles() {
  static const std::array profiles{Profile::load(golden_path("kv/v1.profile")),
                                   Profile::load(golden_path("kv/v2.profile"))};
  return profiles;
}

// Its values agree between devices only within a tolerance, so it returns none.
Bytes restore(const KvFrame& frame, Device device) {
  const auto& [first, second] = golden_profiles();
  const bool is_version_1 = frame.profile() == first.fingerprint();
  const Profile& profile = is_version_1 ? first : second;
  Cache cache(profile, frame.dtype(), frame.tokens(), device);
  // The seed of version 1 is a dump's first frame, which lacks the last layer.
  if (is_version_1) cache.layers.pop_back();
  decode_kv(profile, frame, cache.layers);
  return {};
}

template <class AnyFrame>
Bytes decode_as(const Bytes& bytes, Device device) {
  return restore(AnyFrame::view(bytes), device);
}

/// Frames of this version, and one of version 1 from a golden dump.
std::vector<Bytes> kv_frames() {
  const Profile& profile = golden_profiles().back();
  std::vector<Bytes> all;
  for (const char* spec : {"calibrated:0.5", "calibrated:2", "calibrated:7"}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
      // The longer frame has enough outliers to hold `fixed` frames.
      for (const std::int64_t tokens : {12, 24}) {
        const KvFrame frame = Cache(profile, dtype, tokens).coded(profile, spec);
        all.emplace_back(frame.bytes().begin(), frame.bytes().end());
      }
    }
  }
  // The dump's first frame follows its description, which starts the list of frames with its size.
  const std::string dump = to_text(contents_of(golden_path("kv/v1-calibrated-2.dump")));
  const std::string list = R"("frames":[[)";
  const std::size_t size = std::stoul(dump.substr(dump.find(list) + list.size()));
  all.push_back(to_bytes(dump.substr(20 + load<u32>(&dump[8]), size)));
  return all;
}

void read_profile(const Bytes& bytes) {
  const Profile profile(bytes);
  const Cache cache(profile, DType::kBFloat16, 8);
  decode_kv(profile, cache.coded(profile, "calibrated:2"), cache.layers);
}

void read_packet(const Bytes& bytes) {
  const Shape shape = VideoDecoder::shape_of(bytes);
  if (size_of(DType::kUInt8, shape) > kMostRestoredBytes) return;
  Bytes picture(size_of(DType::kUInt8, shape));
  VideoDecoder().decode(bytes, {picture.data(), DType::kUInt8, shape});
}

void read_each_tensor(const fs::path& path) {
  const TensorFile file(path);
  for (std::size_t i = 0; i < file.tensors().size(); ++i) {
    if (size_of(file.tensors()[i].dtype, file.tensors()[i].shape) > kMostRestoredBytes) return;
    static_cast<void>(file.read(i));
  }
}

void read_tensors(const Bytes& bytes) {
  const fs::path path = written(bytes);
  read_each_tensor(path);
  files::pack(path, "/dev/null");
}

void read_pack(const Bytes& bytes) {
  const fs::path path = written(bytes);
  const files::Report report = files::inspect(path, true);
  // If the reader let such a name through, unpacking it could write outside the scratch folder.
  const auto may_leave = [](const files::MemberReport& member) {
    return member.name.starts_with('/') || member.name.find("..") != std::string::npos;
  };
  if (report.original_bytes > kMostRestoredBytes || std::ranges::any_of(report.members, may_leave))
    return;
  fs::remove_all(scratch() / "unpacked");
  files::unpack(path, scratch() / "unpacked");
}

Store open_store(const std::vector<std::string>& tiers, bool mirrors = false) {
  return Store(tiers, {.log = [](const std::string&) {}, .mirrors_memory_tiers = mirrors});
}

std::string disk_tier() { return "disk:" + scratch().string(); }

Prefix save_prefix(Store& store) {
  std::vector<float> values(512 * 64);
  const TensorView pool{values.data(), DType::kFloat32, {1, 1, 512, 64}};
  Prefix prefix{.model = "another", .tokens = std::vector<std::int64_t>(512)};
  store.save(prefix, {{{0, pool, pool}}});
  store.flush();
  return prefix;
}

void read_journal(const Bytes& bytes) {
  fs::remove_all(scratch() / "widelane-store");
  fs::copy(golden_path("store-2/widelane-store"), scratch() / "widelane-store",
           fs::copy_options::recursive);
  written(bytes, "widelane-store/index");
  Store store = open_store({disk_tier()});
  save_prefix(store);
  store.verify();
}

/// Starts a disk tier that holds one note, and returns the note's file.
fs::path write_note(const Prefix& prefix) {
  fs::remove_all(scratch() / "widelane-store");
  Store store = open_store({disk_tier()});
  store.write_note(prefix, "What a caller keeps.");
  store.flush();
  for (const auto& entry : fs::recursive_directory_iterator(scratch() / "widelane-store")) {
    if (entry.is_regular_file() && storage::Chunk::label_of(contents_of(entry))) return entry;
  }
  throw std::logic_error("the note has no file");
}

std::vector<Bytes> notes() { return {contents_of(write_note({.model = "noted"}))}; }

void read_note(const Bytes& bytes) {
  const Prefix prefix{.model = "noted"};
  written(bytes, write_note(prefix));
  if (!open_store({disk_tier()}).read_note(prefix)) throw Error("the store dropped the note");
}

/// What stores tell each other: a worker's tier updates, and a clear log.
std::vector<Bytes> store_messages() {
  Store worker = open_store({"ram:1MiB"});
  static_cast<void>(worker.take_tier_updates());
  save_prefix(worker);
  const std::string updates = worker.take_tier_updates();
  return {to_bytes(updates), to_bytes(storage::encode_clear_records({1, 2}, 3))};
}

void read_store_message(const Bytes& bytes) {
  fs::remove_all(scratch() / "widelane-store");
  Store scheduler = open_store({"ram:1MiB", disk_tier()}, true);
  const Prefix prefix{.model = "another", .tokens = std::vector<std::int64_t>(512)};
  const auto look_up = [&] {
    static_cast<void>(scheduler.worth_fetching(scheduler.find(prefix, 512), 0, {1e-4, 1e4}));
  };
  try {
    scheduler.apply_tier_updates(to_text(bytes));
    look_up();
  } catch (const Error&) {
    if (bytes.size() % sizeof(storage::ClearRecord) != 0) throw;
  }
  written(bytes, "widelane-store/cleared");
  look_up();
}

/// A pool's URL, which is only parsed, or a codec.
void read_spec(const Bytes& bytes) {
  const std::string text = to_text(bytes);
  hide_passwords(text);
  if (text.find("//") != std::string::npos) {
    storage::valkey::Address::parse(text);
    return;
  }
  const std::string spec = Codec::parse(text).spec();
  if (Codec::parse(spec).spec() != spec) throw std::logic_error(spec + " parses as another codec");
}

Seeds specs() {
  return texts({"lossless", "fixed:4", "calibrated:1.5", "video:20", "bounded:1e-3",
                "valkeys://user:p%40ss@a.invalid:1,[2001:db8::1]:2/3?ttl=1h&ca=a&cert=b&key=c"});
}

std::vector<Bytes> chunks() {
  auto all = both(golden("store/widelane-store", ""), golden("store-2/widelane-store", ""))();
  std::erase_if(all, [](const Bytes& bytes) { return !storage::Chunk::label_of(bytes); });
  return all;
}

void read_chunk(Bytes bytes) {
  const auto label = storage::Chunk::label_of(bytes);
  const auto chunk = storage::Chunk::parse({bytes, nullptr}, label ? label->id() : storage::Id{});
  for (const auto& frame : chunk->frames())
    std::visit([](const auto& own) { restore(own, {}); }, frame);
}

std::vector<Parser> data_parsers() {
  return {
      {"frame", golden("frames", ".wlf"), [](const Bytes& bytes) { decode_as<Frame>(bytes, {}); },
       repair_frame, decode_as<Frame>},
      {"calibrated", kv_frames, [](const Bytes& bytes) { decode_as<KvFrame>(bytes, {}); },
       repair_kv_frame, decode_as<KvFrame>},
      {"packet", golden("packets", ".wlv"), read_packet, repair_end},
      {"profile", golden("kv", ".profile"), read_profile, repair_end},
      {"pack", golden("packs", ".wl"), read_pack, repair_pack},
      {"load", golden("packs", ".wl"), [](const Bytes& bytes) { read_each_tensor(written(bytes)); },
       repair_pack},
      {"safetensors", golden("packs", ".safetensors"), read_tensors},
      {"npy", golden("packs", ".npy"), read_tensors},
      {"npz", golden("packs", ".npz"), read_tensors},
      {"index", both(golden("store", "index"), golden("store-2", "index")), read_journal,
       repair_journal},
      {"chunk", chunks, read_chunk, repair_chunk},
      {"note", notes, read_note, repair_chunk},
      {"store_message", store_messages, read_store_message},
      {"spec", specs(), read_spec},
  };
}

}  // namespace

const std::vector<Parser>& parsers() {
  static const std::vector<Parser> all = [] {
    std::vector<Parser> joined = data_parsers();
    for (Parser& parser : planner_parsers()) joined.push_back(std::move(parser));
    return joined;
  }();
  return all;
}

}  // namespace widelane::fuzzing
