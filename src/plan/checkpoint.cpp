#include "plan/checkpoint.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <map>

#include "core/text.hpp"
#include "core/units.hpp"
#include "files/input_file.hpp"
#include "files/model_folder.hpp"
#include "files/shard_index.hpp"
#include "format/errors.hpp"
#include "format/safetensors_header.hpp"

namespace widelane::planning {
namespace {

namespace fs = std::filesystem;
using Tensor = Checkpoint::Tensor;

constexpr std::size_t kMostTensors = 1 << 21;

bool is_lfs_pointer(const fs::path& path) {
  const files::InputFile file(path);
  return file.size() >= kLfsPointerStart.size() &&
         file.read(0, kLfsPointerStart.size()) == kLfsPointerStart;
}

/// The files of a folder's checkpoint. Mistral's folders hold the weights twice, so the names that
/// transformers loads come first.
std::vector<fs::path> files_of(const fs::path& folder) {
  std::error_code unknown;
  for (const std::string stem : {"model", "consolidated"}) {
    const fs::path whole = folder / (stem + ".safetensors");
    if (exists(whole, unknown)) return {whole};
    const fs::path index = folder / (stem + ".safetensors.index.json");
    if (!exists(index, unknown)) continue;
    if (is_lfs_pointer(index)) return {index};
    return files::within(index.string(), [&] { return files::shards_of(index); });
  }
  // Without an index, shards are named as in model-00001-of-00004.safetensors.
  std::vector<fs::path> others;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unknown)) {
    const std::string name = entry.path().filename();
    if (files::names_safetensors(name) && contains(name, "-of-")) others.push_back(entry);
  }
  if (others.empty()) return {};
  std::ranges::sort(others);
  const std::string first = others.front().filename();
  const std::string ending = first.substr(first.rfind("-of-"));
  std::erase_if(others, [&](const fs::path& path) { return !path.native().ends_with(ending); });
  std::size_t count = 0;
  std::from_chars(ending.data() + 4, ending.data() + ending.size(), count);
  if (count != others.size()) return {folder / ("one of *" + ending)};
  return others;
}

std::optional<DType> plain_float(std::string_view type) {
  if (type == "bfloat16" || type == "BF16") return DType::kBFloat16;
  if (type == "float16" || type == "F16") return DType::kFloat16;
  if (type == "float32" || type == "F32") return DType::kFloat32;
  return {};
}

bool is_in_encoder(std::string_view name) {
  return std::ranges::any_of(std::array{"vision", "visual", "audio", "image", "projector"},
                             [&](std::string_view word) { return contains(name, word); });
}

/// The number of the language model's layer that a tensor belongs to, if any.
std::optional<double> layer_of(const std::string& name) {
  if (is_in_encoder(name)) return {};
  const std::string dotted = "." + name;
  for (const std::string_view list : {".layers.", ".h.", ".blocks.", ".layer."}) {
    const std::size_t start = dotted.find(list);
    if (start == std::string::npos) continue;
    int number = 0;
    const char* digits = dotted.data() + start + list.size();
    if (std::from_chars(digits, dotted.data() + dotted.size(), number).ec == std::errc{}) {
      return number;
    }
  }
  return {};
}

/// Whether a program loads a tensor to generate text. Checkpoints also hold layers for speculative
/// decoding, and old ones hold causal masks and rotary frequencies.
bool is_loaded(const Tensor& tensor, const Model& model) {
  const std::string& name = tensor.name;
  const bool is_mask =
      name.ends_with(".masked_bias") || (name.ends_with("bias") && tensor.rank == 4);
  // DeepSeek and GLM number their speculative layer after the last.
  const bool is_in_decoder = name.starts_with("model.layers.") || contains(name, "language_model.");
  const bool is_speculative =
      contains("." + name, ".mtp") || (is_in_decoder && layer_of(name) >= model.layers);
  return !is_mask && !is_speculative && !name.ends_with("rotary_emb.inv_freq");
}

/// Scales the bits of the matrices that are `chosen`, so that they take `bytes` together.
template <class Test>
void scale(Model& model, double bytes, Test chosen) {
  double bits = 0;
  for (const Matrix& matrix : model.matrices) {
    if (chosen(matrix)) bits += matrix.parameters() * matrix.bits;
  }
  for (Matrix& matrix : model.matrices) {
    if (chosen(matrix)) matrix.bits *= 8 * bytes / bits;
  }
}

/// Makes weight_bytes() equal `total`. The layers' matrices and the head get their own bytes, where
/// those are known, and the other parameters get the rest.
void share_out(Model& model, double total, double layers, double head) {
  const auto is_head = [](const Matrix& matrix) { return matrix.part == Matrix::Part::kHead; };
  Model fitted = model;
  if (layers > 0) scale(fitted, layers, std::not_fn(is_head));
  if (head > 0) scale(fitted, head, is_head);
  double rest = total;
  for (const Matrix& matrix : fitted.matrices) rest -= matrix.parameters() * matrix.bits / 8;
  if (layers > 0 && rest > 0 && model.other_parameters > 0) {
    fitted.other_bits = 8 * rest / model.other_parameters;
    model = std::move(fitted);
    return;
  }
  const double factor = total / model.weight_bytes();
  for (Matrix& matrix : model.matrices) matrix.bits *= factor;
  model.other_bits *= factor;
}

}  // namespace

std::optional<DType> Checkpoint::dtype() const {
  std::map<std::string_view, double> bytes;
  for (const Tensor& tensor : tensors) bytes[tensor.type] += tensor.bytes;
  if (bytes.empty()) return {};
  const auto by_bytes = [](const auto& pair) { return pair.second; };
  return plain_float(std::ranges::max_element(bytes, {}, by_bytes)->first);
}

Checkpoint read_checkpoint(const fs::path& folder) {
  Checkpoint checkpoint;
  for (const fs::path& path : files_of(folder)) {
    std::error_code unknown;
    if (!exists(path, unknown)) return {{}, path.filename().string() + " is missing"};
    if (is_lfs_pointer(path)) return {{}, path.filename().string() + " is a Git LFS pointer"};
    files::within(path.string(), [&] {
      const files::InputFile file(path);
      const std::string start = file.read(0, std::min(file.size(), files::kLengthBytes));
      const std::string header = file.read(0, files::safetensors_header_bytes(start, file.size()));
      for (const files::TensorEntry& entry : files::safetensors_entries(header, file.size())) {
        checkpoint.tensors.push_back(
            {entry.name, entry.type_name(), entry.shape.size(), static_cast<double>(entry.bytes)});
      }
      files::check_limit("tensors", checkpoint.tensors.size(), kMostTensors);
    });
  }
  if (!checkpoint.tensors.empty()) checkpoint.origin = "checkpoint";
  return checkpoint;
}

Checkpoint described_checkpoint(const Fields& description) {
  Checkpoint checkpoint{{}, description.text("tensors_origin", "")};
  for (const Fields& each : description.objects("tensors")) {
    checkpoint.tensors.push_back({each.text("name"), each.text("type"),
                                  static_cast<std::size_t>(each.count("rank", 0)),
                                  each.number("bytes")});
  }
  return checkpoint;
}

void fit_to_checkpoint(Model& model, const Checkpoint& checkpoint) {
  // A checkpoint of plain floats is converted to the config's dtype as it is loaded.
  const std::optional<DType> stored = checkpoint.dtype();
  const bool converts =
      model.quantisation.empty() && stored && size_of(*stored) != size_of(model.dtype);
  double total = 0;
  double unused = 0;
  double layers = 0;
  double head = 0;
  double embeddings = 0;
  for (const Tensor& tensor : checkpoint.tensors) {
    double bytes = tensor.bytes;
    if (converts && plain_float(tensor.type) == stored) {
      bytes *= model.value_bytes() / static_cast<double>(size_of(*stored));
    }
    if (!is_loaded(tensor, model)) {
      unused += bytes;
      continue;
    }
    total += bytes;
    if (layer_of(tensor.name)) {
      layers += tensor.rank >= 2 ? bytes : 0;
    } else if (contains(tensor.name, "lm_head.")) {
      head += bytes;
    } else if (contains(tensor.name, "embed_tokens.") || contains(tensor.name, "wte.")) {
      embeddings += bytes;
    }
  }
  // A tied head that was saved beside its embeddings is loaded once.
  if (model.ties_embeddings && head == embeddings) {
    total -= head;
    unused += head;
  }
  if (total == 0) throw FormatError("the checkpoint holds none of the model's weights");
  share_out(model, total, layers, head > 0 || !model.ties_embeddings ? head : embeddings);

  model.weight_origin = checkpoint.origin;
  if (converts) model.weight_origin += ", loaded as " + std::string(name_of(model.dtype));
  if (unused > 0) model.weight_origin += ", without " + format_size(unused) + " that is not loaded";
  const double bits = 8 * total / model.parameters();
  const double least = model.quantisation.empty() && stored ? 0.8 * 8 * model.value_bytes() : 1;
  if (bits < least || bits > 64) {
    model.weight_origin +=
        "; at " + format_number(bits) + " bits a weight, it may not be this config's";
  }
  // Packed integers under a config that names no method are a quantisation all the same.
  if (model.quantisation.empty() && !stored) model.quantisation = "unnamed";
}

}  // namespace widelane::planning
