#include "plan/outline.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "format/errors.hpp"

namespace widelane::planning {
namespace {

constexpr std::size_t kMostShapes = 4096;

/// The name under which a module's matrix is shown. It knows transformers' names and GGUF's.
std::string label_of(std::string_view module) {
  static const std::map<std::string_view, std::string_view> kLabels{
      {"q_proj", "qkv"},
      {"k_proj", "qkv"},
      {"v_proj", "qkv"},
      {"attn_q", "qkv"},
      {"attn_k", "qkv"},
      {"attn_v", "qkv"},
      {"o_proj", "attention out"},
      {"attn_output", "attention out"},
      {"gate_proj", "up"},
      {"up_proj", "up"},
      {"gate_up_proj", "up"},
      {"ffn_gate", "up"},
      {"ffn_up", "up"},
      {"down_proj", "down"},
      {"ffn_down", "down"},
      {"ffn_gate_exps", "up"},
      {"ffn_up_exps", "up"},
      {"ffn_down_exps", "down"},
      {"ffn_gate_shexp", "up"},
      {"ffn_up_shexp", "up"},
      {"ffn_down_shexp", "down"}};
  const std::string_view last = module.substr(module.rfind('.') + 1);
  const auto known = kLabels.find(last);
  return std::string(known == kLabels.end() ? last.substr(0, 64) : known->second);
}

bool is_output_projection(const Matrix& matrix, double hidden) {
  if (matrix.part == Matrix::Part::kRouter || matrix.part == Matrix::Part::kHead) return false;
  // An input projection can have as many outputs by chance, as that of OLMoE's experts does.
  return matrix.outputs == hidden && !matrix.name.ends_with("up") && matrix.name != "qkv";
}

}  // namespace

void Outline::add(Matrix matrix, const std::vector<Module>& parts) {
  matrix.layers = 1;
  matrix.outputs = 0;
  for (const Module& part : parts) matrix.outputs += part.outputs;
  matrix.is_output_projection = is_output_projection(matrix, model.hidden);
  const auto shape = [](const Matrix& each) {
    return std::tie(each.inputs, each.outputs, each.experts, each.active, each.uses, each.part,
                    each.name);
  };
  auto same = std::ranges::find(model.matrices, shape(matrix), shape);
  if (same == model.matrices.end()) {
    files::check_limit("shapes of matrices", model.matrices.size() + 1, kMostShapes);
    same = model.matrices.insert(same, matrix);
  } else {
    same->bits = (same->bits * same->layers + matrix.bits) / (same->layers + 1);
    same->layers += 1;
  }
  const auto index = static_cast<std::size_t>(same - model.matrices.begin());
  for (const Module& part : parts) modules.push_back({part.name, part.outputs, index});
}

void Outline::add_modules(const std::vector<Matrix>& each) {
  std::vector<std::pair<Matrix, std::vector<Module>>> products;
  std::map<std::tuple<std::string, std::string, double, double>, std::size_t> places;
  for (Matrix matrix : each) {
    const Module module{matrix.name, matrix.outputs};
    matrix.name = label_of(module.name);
    if (matrix.part == Matrix::Part::kHead) matrix.name = "head";
    if (matrix.part == Matrix::Part::kRouter) matrix.name = "router";
    if (matrix.experts > 1) {
      matrix.name.insert(0, "experts ");
    } else if (module.name.find("shared_") != std::string::npos || module.name.ends_with("shexp")) {
      matrix.name.insert(0, "shared ");
    }
    const std::string parent = module.name.substr(0, module.name.rfind('.') + 1);
    const auto [place, is_new] =
        places.try_emplace({parent, matrix.name, matrix.inputs, matrix.experts}, products.size());
    if (is_new) {
      products.push_back({matrix, {module}});
      continue;
    }
    auto& [joined, parts] = products[place->second];
    joined.bits = (joined.bits * joined.outputs + matrix.bits * matrix.outputs) /
                  (joined.outputs + matrix.outputs);
    joined.outputs += matrix.outputs;
    parts.push_back(module);
  }
  for (const auto& [matrix, parts] : products) add(matrix, parts);
}

void Outline::add(const Attention& attention) {
  const auto shape = [](const Attention& each) {
    return std::tie(each.heads, each.kv_heads, each.cached_values, each.head_values,
                    each.decoding_head_values, each.window, each.borrowed_values, each.stride,
                    each.selected);
  };
  const auto same = std::ranges::find(model.attention, shape(attention), shape);
  if (same == model.attention.end()) {
    model.attention.push_back(attention);
  } else {
    same->layers += attention.layers;
  }
}

}  // namespace widelane::planning
