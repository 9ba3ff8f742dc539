#include "plan/gguf.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <set>

#include "core/text.hpp"
#include "core/units.hpp"
#include "format/errors.hpp"
#include "plan/gguf_header.hpp"
#include "plan/outline.hpp"

namespace widelane::planning {
namespace {

namespace fs = std::filesystem;
using Part = Matrix::Part;

constexpr double kMostParts = 1024;
constexpr std::size_t kMostTensors = 1 << 16;
constexpr std::string_view kFirstPart = "-00001-of-";
constexpr std::size_t kPartEnding = std::string_view("-00001-of-00003.gguf").size();

// Where the metadata does not say which layers slide, llama.cpp knows it by the architecture: every
// so many layers, one has full attention. With 1, it ignores the window.
constexpr auto kWindowPeriods = std::to_array<std::pair<std::string_view, double>>({
    {"afmoe", 4},
    {"cohere2", 4},
    {"exaone-moe", 4},
    {"exaone4", 4},
    {"gemma2", 2},
    {"gemma3", 6},
    {"gemma3n", 5},
    {"gpt-oss", 2},
    {"llama", 1},
    {"llama4", 4},
    {"olmo2", 4},
    {"phi3", 1},
    {"phimoe", 1},
});

// The attention's keys that are read, or that leave the cache alone, by their starts.
constexpr auto kKnownAttentionKeys = std::to_array<std::string_view>(
    {"head_count", "key_length", "value_length", "sliding_window", "shared_kv_layers", "indexer.",
     "causal", "layer_norm_", "group_norm_", "max_alibi_bias", "clamp_kqv", "scale", "output_scale",
     "value_scale", "temperature_"});

std::optional<std::size_t> block_of(std::string_view name) {
  std::size_t index = 0;
  if (!name.starts_with("blk.")) return {};
  if (std::from_chars(name.data() + 4, name.data() + name.size(), index).ec != std::errc{})
    return {};
  return index;
}

class Reader {
 public:
  explicit Reader(const GgufHeader& header) : header_(header) {}

  Model read() {
    const auto architecture = header_.texts.find("general.architecture");
    if (architecture == header_.texts.end()) throw FormatError("general.architecture is missing");
    // llama.cpp computes and caches in float16 unless it is told otherwise.
    model_ = Model::of(architecture->second.substr(0, 64), DType::kFloat16);
    model_.origin = model_.weight_origin = "GGUF header";
    model_.kv_origin = "llama.cpp's default";
    model_.quantisation = "gguf";
    check_kind();
    // Layers for speculative decoding come last, and are not loaded.
    model_.layers = size("block_count") - size("nextn_predict_layers", 0);
    if (model_.layers < 1 || model_.layers > kMostLayers) {
      refuse("block_count", "must be from 1 to " + std::to_string(kMostLayers));
    }
    model_.hidden = size("embedding_length");
    add_weights();
    for (layer_ = 0; static_cast<double>(layer_) < model_.layers; ++layer_) add_layer();
    if (model_.attention.empty() && model_.state_bytes == 0) {
      throw FormatError("none of its layers has attention, or a recurrence that is known");
    }
    return model_;
  }

 private:
  [[noreturn]] void refuse(std::string_view key, const std::string& why) const {
    throw FormatError(model_.type + "." + std::string(key.substr(0, 64)) + " " + why);
  }

  [[nodiscard]] const std::vector<double>* find(std::string_view key) const {
    const auto found = header_.numbers.find(model_.type + "." + std::string(key));
    return found == header_.numbers.end() ? nullptr : &found->second;
  }

  /// A whole number, or the current layer's if there is a list. It may be 0 if it has a default.
  [[nodiscard]] double size(std::string_view key, std::optional<double> absent = {}) const {
    const std::vector<double>* values = find(key);
    if (values == nullptr && absent) return *absent;
    if (values == nullptr) refuse(key, "is missing");
    if (values->size() != 1 && values->size() <= layer_) refuse(key, "does not list every layer");
    const double value = (*values)[values->size() == 1 ? 0 : layer_];
    if (value != std::floor(value) || value < (absent ? 0 : 1) || value > 0x1p31) {
      refuse(key, "must be a whole number from 1 to 2^31");
    }
    return value;
  }

  [[nodiscard]] bool has_tensor(std::string_view name) const {
    return modules_.contains("blk." + std::to_string(layer_) + "." + std::string(name));
  }

  void check_kind() const {
    if (model_.type == "clip" || model_.type.starts_with("t5") ||
        size("attention.causal", 1) == 0) {
      throw FormatError("it holds an encoder (" + model_.type + "), and only decoders are planned");
    }
    const std::string prefix = model_.type + ".attention.";
    for (const auto& [key, values] : header_.numbers) {
      if (!key.starts_with(prefix) || key.ends_with("_lora_rank")) continue;
      const std::string_view rest = std::string_view(key).substr(prefix.size());
      if (std::ranges::none_of(kKnownAttentionKeys,
                               [&](auto own) { return rest.starts_with(own); })) {
        refuse("attention." + std::string(rest),
               "is set, and its effect on the cache is not known");
      }
    }
  }

  void add_weights() {
    const auto is_head = [](const auto& tensor) { return tensor.name == "output.weight"; };
    model_.ties_embeddings = std::ranges::none_of(header_.tensors, is_head);
    std::vector<Matrix> matrices;
    std::optional<Matrix> head;
    double other_bytes = 0;
    for (const GgufHeader::Tensor& tensor : header_.tensors) {
      const std::optional<std::size_t> block = block_of(tensor.name);
      if ((block && static_cast<double>(*block) >= model_.layers) || tensor.values() == 0) continue;
      const std::string name = tensor.name.substr(0, tensor.name.rfind(".weight"));
      modules_.insert(name);
      const bool is_matrix = name != tensor.name && tensor.shape.size() >= 2 &&
                             !contains(name, "conv1d") && !name.ends_with(".conv") &&
                             !contains(name, "norm") && !contains(name, "lerp");
      if (is_matrix && name == (model_.ties_embeddings ? "token_embd" : "output")) {
        head = matrix_of(tensor, name, Part::kHead);
      } else if (is_matrix && block) {
        const bool feeds = contains(name, "ffn_") || contains(name, "channel_mix");
        const Part part = feeds ? Part::kFeedForward : Part::kAttention;
        matrices.push_back(
            matrix_of(tensor, name, contains(name, "gate_inp") ? Part::kRouter : part));
      } else {
        model_.other_parameters += tensor.values();
        other_bytes += tensor.bytes;
        if (name != tensor.name && contains(name, "norm")) model_.norms += 1;
        if (contains(name, "_embd")) model_.embedding_parameters += tensor.values();
      }
    }
    if (matrices.empty()) throw FormatError("it holds no layer's weights");
    if (head) matrices.push_back(*head);
    outline_.add_modules(matrices);
    if (other_bytes > 0) model_.other_bits = 8 * other_bytes / model_.other_parameters;
  }

  [[nodiscard]] Matrix matrix_of(const GgufHeader::Tensor& tensor, const std::string& name,
                                 Part part) const {
    Matrix matrix{name, part, 1, tensor.shape[0], tensor.values() / tensor.shape[0]};
    matrix.bits = 8 * tensor.bytes / tensor.values();
    if (name.ends_with("exps") && tensor.shape.size() == 3) {
      matrix.experts = tensor.shape[2];
      matrix.outputs = tensor.shape[1];
      matrix.active = std::min(size("expert_used_count"), matrix.experts);
    }
    return matrix;
  }

  void add_layer() {
    const bool recurs = add_state();
    // A hybrid's layer may hold a recurrence or an MLP, and no attention.
    const bool is_hybrid = find("ssm.conv_kernel") != nullptr || recurs;
    if (is_hybrid && (!has_tensor("attn_output") || has_tensor("ssm_conv1d_q"))) return;
    if (find("attention.head_count") == nullptr) refuse("attention.head_count", "is missing");
    const double heads = size("attention.head_count", 0);
    if (heads > 0 && size("attention.head_count_kv", heads) > 0) add_attention(heads);
  }

  /// Adds the layer's recurrent state, if it has one. llama.cpp keeps it in float32.
  bool add_state() {
    double values = 0;
    if (has_tensor("time_mix_key")) {
      values = model_.hidden * (size("wkv.head_size") + size("token_shift_count", 2));
    } else if (has_tensor("shortconv.conv")) {
      values = model_.hidden * (size("shortconv.l_cache") - 1);
    } else if (has_tensor("ssm_conv1d_q")) {
      const double inner = size("attention.head_count") * size("kda.head_dim");
      values = inner * (size("kda.head_dim") + 3 * (size("ssm.conv_kernel") - 1));
    } else if (has_tensor("ssm_conv1d")) {
      const double inner = size("ssm.inner_size");
      const double state = size("ssm.state_size");
      const double channels = inner + 2 * size("ssm.group_count", 0) * state;
      values = inner * state + channels * (size("ssm.conv_kernel") - 1);
    }
    model_.state_bytes += values * sizeof(float);
    model_.recurrent_flops_per_token += kFlopsPerStateValue * values;
    return values > 0;
  }

  [[nodiscard]] double window() const {
    // Llama 4's converter leaves the size of its chunks out.
    const double window = size("attention.sliding_window", model_.type == "llama4" ? 8192 : 0);
    if (window == 0) return kUnlimited;
    constexpr std::string_view kPattern = "attention.sliding_window_pattern";
    if (const auto* pattern = find(kPattern); pattern != nullptr && pattern->size() > 1) {
      return size(kPattern, 0) > 0 ? window : kUnlimited;
    }
    const auto* known =
        std::ranges::find(kWindowPeriods, model_.type, &std::pair<std::string_view, double>::first);
    if (known == kWindowPeriods.end()) {
      refuse("attention.sliding_window", "is set, and which layers slide is not known");
    }
    const bool is_full = std::fmod(layer_ + 1, size(kPattern, known->second)) == 0;
    return is_full ? kUnlimited : window;
  }

  void add_attention(double heads) {
    Attention attention{1, heads, size("attention.head_count_kv", heads), 0, 0, 0, window()};
    double key = size("attention.key_length", std::floor(model_.hidden / heads));
    double value = size("attention.value_length", std::floor(model_.hidden / heads));
    if (std::isfinite(attention.window)) {
      key = size("attention.key_length_swa", key);
      value = size("attention.value_length_swa", value);
    }
    attention.cached_values = attention.kv_heads * (key + value);
    attention.head_values = attention.decoding_head_values = key + value;
    if (const double rank = size("attention.kv_lora_rank", 0); rank > 0) {
      attention.kv_heads = 1;
      attention.cached_values = rank + size("rope.dimension_count");
      attention.decoding_head_values = attention.cached_values + rank;
      attention.head_values =
          size("attention.key_length_mla", key) + size("attention.value_length_mla", value);
    }
    if (static_cast<double>(layer_) >= model_.layers - size("attention.shared_kv_layers", 0)) {
      std::swap(attention.cached_values, attention.borrowed_values);
    }
    if (has_tensor("indexer.attn_k")) {
      const double index = size("attention.indexer.key_length");
      attention.selected = size("attention.indexer.top_k");
      outline_.add(
          Attention{1, size("attention.indexer.head_count"), 1, index, index, index, kUnlimited});
    }
    outline_.add(attention);
  }

  const GgufHeader& header_;
  Outline outline_;
  Model& model_ = outline_.model;
  std::set<std::string> modules_;
  std::size_t layer_ = 0;
};

GgufHeader header_of(const fs::path& path) {
  return files::within(path.string(), [&] { return read_gguf_header(path); });
}

/// The path of a split model's part. They are named as in model-00001-of-00003.gguf.
fs::path part_of(const fs::path& path, int number) {
  std::string name = path;
  if (name.size() < kPartEnding || name.compare(name.size() - 14, 4, "-of-") != 0) {
    throw FormatError(name + " is a part of a split model, but its name does not end as in " +
                      "-00001-of-00003.gguf");
  }
  const std::string digits = std::to_string(100'000 + number).substr(1);
  return name.replace(name.size() - kPartEnding + 1, digits.size(), digits);
}

}  // namespace

std::optional<fs::path> find_gguf(const fs::path& path) {
  std::error_code unknown;
  if (!is_directory(path, unknown)) {
    if (fold_case(path.extension().string()) == ".gguf" || starts_as_gguf(path)) return path;
    return {};
  }
  if (exists(path / "config.json", unknown)) return {};
  std::set<fs::path> models;
  for (const fs::directory_entry& entry : fs::directory_iterator(path, unknown)) {
    const std::string name = entry.path().filename();
    const bool is_later_part = contains(name, "-of-0") && !contains(name, kFirstPart);
    // A vision tower comes in a file of its own.
    if (name.ends_with(".gguf") && !is_later_part && !contains(name, "mmproj"))
      models.insert(entry);
  }
  if (models.size() > 1) {
    throw Error(path.string() + " holds several GGUF models: name one, such as " +
                models.begin()->string());
  }
  if (models.empty()) return {};
  return *models.begin();
}

Model read_gguf(const fs::path& path) {
  GgufHeader header = header_of(path);
  fs::path first = path;
  const auto split = header.numbers.find("split.count");
  if (split != header.numbers.end() && split->second.size() == 1 && split->second[0] > 1) {
    if (split->second[0] > kMostParts)
      throw FormatError(path.string() + ": split.count is above 1024");
    const auto parts = static_cast<int>(split->second[0]);
    first = part_of(path, 1);
    header = header_of(first);
    for (int number = 2; number <= parts; ++number) {
      const GgufHeader part = header_of(part_of(path, number));
      header.tensors.insert(header.tensors.end(), part.tensors.begin(), part.tensors.end());
      files::check_limit("tensors", header.tensors.size(), kMostTensors);
    }
  }
  Model model = files::within(first.string(), [&] { return Reader(header).read(); });
  model.source = first;
  return model;
}

}  // namespace widelane::planning
