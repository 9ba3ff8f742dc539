#include "plan/measured.hpp"

namespace widelane::planning {
namespace {

Matrix::Part part_of(const Fields& matrix) {
  const std::string part = matrix.text("part");
  if (part == "head") return Matrix::Part::kHead;
  if (part == "router") return Matrix::Part::kRouter;
  return part == "attention" ? Matrix::Part::kAttention : Matrix::Part::kFeedForward;
}

}  // namespace

Outline read_measured(const Fields& measured, DType dtype) {
  Outline outline{Model::of(measured.text("type"), dtype)};
  Model& model = outline.model;
  model.origin = "transformers";
  model.omission = measured.text("omission");
  model.ties_embeddings = measured.flag("ties_embeddings");
  model.layers = measured.positive("layers");
  model.hidden = measured.positive("hidden");
  model.other_parameters = measured.number("other_parameters");
  model.embedding_parameters = measured.number("embedding_parameters");
  model.norms = measured.number("norms");
  model.state_bytes = measured.number("state_bytes");
  model.recurrent_flops_per_token = kFlopsPerStateValue * measured.number("state_values");
  std::vector<Matrix> matrices;
  for (const Fields& each : measured.objects("matrices")) {
    matrices.push_back({each.text("name"), part_of(each), 1, each.positive("inputs"),
                        each.positive("outputs"), each.positive("experts"), each.positive("active"),
                        model.other_bits, each.positive("uses")});
  }
  outline.add_modules(matrices);
  for (const Fields& each : measured.objects("attention")) {
    const double head = each.number("head_values");
    outline.add(Attention{1, each.positive("heads"), each.positive("kv_heads"),
                          each.number("cached_values"), head,
                          each.number("decoding_head_values", head),
                          each.number("window", kUnlimited), each.number("borrowed_values", 0),
                          each.number("stride", 1), each.number("selected", kUnlimited)});
  }
  for (const Fields& each : measured.objects("unfinished_groups")) {
    model.unfinished_groups.push_back({each.positive("tokens"), each.number("entry_values", 0),
                                       each.flag("has_entry"), each.number("buffered_values", 0)});
  }
  return outline;
}

}  // namespace widelane::planning
