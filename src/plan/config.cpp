#include "plan/config.hpp"

#include <algorithm>
#include <cmath>

#include "format/errors.hpp"
#include "plan/config_fields.hpp"
#include "plan/families.hpp"
#include "widelane/plan.hpp"

namespace widelane::planning {
namespace {

using Part = Matrix::Part;

/// Reads a known family's config, one layer at a time.
class Reader {
 public:
  Reader(const Fields& config, DType dtype)
      : family_(family_of(config)),
        config_(config, family_),
        outline_{Model::of(std::string(family_.type), dtype)} {}

  Outline read(const Fields& outer) {
    model_.hidden = hidden_ = size({"hidden_size", "n_embd", "n_embed"});
    const std::vector<std::string> kinds = layer_kinds();
    model_.layers = static_cast<double>(kinds.size());
    for (std::size_t index = 0; index < kinds.size(); ++index) {
      layer_ = "layers." + std::to_string(index) + ".";
      config_.enter_layer(index);
      if (is("nemotron_h")) {
        add_mixer(kinds[index]);
      } else {
        add_block(kinds[index], index);
      }
    }
    layer_.clear();
    add_norms(1);
    add_layer_embeddings();
    const double vocabulary = size({"vocab_size"});
    add("head", Part::kHead, hidden_, {{"lm_head", vocabulary}});
    const bool ties = config_.given().flag("tie_word_embeddings", family_.has(kTiesEmbeddings));
    model_.ties_embeddings = outer.flag("tie_word_embeddings", ties) && !is("nemotron_h");
    if (!model_.ties_embeddings) add_table(vocabulary * hidden_);
    if (is("gpt2")) add_table(size({"n_positions"}) * hidden_);
    model_.omission = config_.defaults_used();
    return outline_;
  }

 private:
  [[nodiscard]] bool is(std::string_view type) const { return family_.type == type; }

  [[nodiscard]] double size(ConfigFields::Keys keys,
                            std::optional<std::int64_t> absent = {}) const {
    return static_cast<double>(config_.size(keys, absent));
  }

  [[nodiscard]] std::vector<std::string> layer_kinds() const {
    const auto list =
        config_.which({"layer_types", "layers_block_type", "hybrid_override_pattern"});
    std::vector<std::string> kinds;
    if (list == "hybrid_override_pattern") {
      for (const char letter : config_.given().text(list)) kinds.emplace_back(1, letter);
    } else {
      kinds = config_.given().texts(list);
    }
    if (kinds.empty() && is("nemotron_h")) config_.decline("hybrid_override_pattern", "is missing");
    const auto key = config_.which({"num_hidden_layers", "n_layer"});
    const std::int64_t layers = kinds.empty() || config_.given().has(key)
                                    ? config_.size({"num_hidden_layers", "n_layer"})
                                    : std::ssize(kinds);
    if (layers > kMostLayers) config_.refuse(key, "is above " + std::to_string(kMostLayers));
    if (kinds.empty()) kinds = usual_layer_kinds(layers);
    if (std::ssize(kinds) != layers) config_.refuse(list, "does not list every layer once");
    if (is("gemma4_text")) kinds.back() = "full_attention";
    return kinds;
  }

  /// The layers of a config that does not list them.
  [[nodiscard]] std::vector<std::string> usual_layer_kinds(std::int64_t layers) const {
    const std::int64_t period =
        family_.period == 0
            ? 0
            : config_.size({"sliding_window_pattern", "full_attention_interval"}, family_.period);
    const bool is_switched = family_.has(kSwitchedWindow);
    const bool slides = (!is_switched || config_.flag({"use_sliding_window"})) &&
                        config_.size({"sliding_window"}, 0) > 0;
    if (slides && family_.has(kOwnWindowRule)) {
      config_.decline("use_sliding_window", "is set, and layer_types is missing");
    }
    const std::int64_t first = slides && is_switched ? config_.size({"max_window_layers"}, 0) : 0;
    std::vector<std::string> kinds;
    for (std::int64_t index = 0; index < layers; ++index) {
      const bool is_full = period > 0 ? (index + 1) % period == 0 : !slides || index < first;
      kinds.emplace_back(is_full                    ? "full_attention"
                         : family_.has(kOutputGate) ? "linear_attention"
                                                    : "sliding_attention");
    }
    return kinds;
  }

  /// Adds a matrix of the current layer. `parts` are named as in the family's checkpoints.
  void add(const std::string& name, Part part, double inputs, std::vector<Module> parts,
           bool bias = false, double experts = 1, double active = 1) {
    std::erase_if(parts, [](const Module& module) { return module.outputs == 0; });
    for (Module& module : parts) {
      module.name.insert(0, layer_);
      model_.other_parameters += bias ? experts * module.outputs : 0;
    }
    outline_.add({name, part, 1, inputs, 0, experts, active, model_.other_bits}, parts);
  }

  void add_table(double parameters) {
    model_.embedding_parameters += parameters;
    model_.other_parameters += parameters;
  }

  void add_norm(double width) {
    model_.norms += 1;
    model_.other_parameters += width * (family_.has(kLayerNorms) ? 2 : 1);
  }

  /// Adds norms of the hidden state.
  void add_norms(int count) {
    for (int index = 0; index < count; ++index) add_norm(hidden_);
  }

  [[nodiscard]] bool has_bias(std::string_view key) const {
    return config_.flag({key, "bias", "use_bias"}, family_.has(kAllBiases));
  }

  void add_block(const std::string& kind, std::size_t index) {
    const bool borrows_cache =
        static_cast<double>(index) >= model_.layers - size({"num_kv_shared_layers"}, 0);
    if (kind == "linear_attention" && family_.has(kOutputGate)) {
      add_delta_rule();
    } else if (kind != "full_attention" && (kind != "sliding_attention" || family_.has(kLatent))) {
      config_.decline("layer_types", "has " + files::in_quotes(kind) + ", which is not known");
    } else if (family_.has(kLatent)) {
      add_latent_attention();
    } else {
      const bool slides =
          kind == "sliding_attention" && config_.given().flag("use_sliding_window", true);
      add_attention(slides ? size({"sliding_window"}) : kUnlimited, borrows_cache);
    }
    const bool shares_a_norm =
        is("falcon") && config_.flag({"parallel_attn"}) &&
        size({"num_ln_in_parallel_attn"}, config_.flag({"new_decoder_architecture"}) ? 2 : 1) != 2;
    add_norms(family_.has(kFourNorms) ? 4 : shares_a_norm ? 1 : 2);
    if (const double width = size({"hidden_size_per_layer_input"}, 0); width > 0) {
      add("layer input gate", Part::kFeedForward, hidden_, {{"per_layer_input_gate", width}});
      add("layer input out", Part::kFeedForward, width, {{"per_layer_projection", hidden_}});
      add_norms(1);
    }

    const bool sparse = is_sparse(static_cast<std::int64_t>(index));
    if (sparse) add_experts();
    if (sparse && !is("gemma4_text")) return;
    const bool has_default = is("gpt2") || is("falcon");
    const auto absent = has_default ? std::optional(4 * std::llround(hidden_)) : std::nullopt;
    const double widening = borrows_cache && config_.flag({"use_double_wide_mlp"}) ? 2 : 1;
    add_feed_forward("", feed_forward_, hidden_,
                     widening * size({"intermediate_size", "n_inner", "ffn_hidden_size"}, absent));
  }

  /// Adds Gemma 4's second table of embeddings, which has a part for each layer.
  void add_layer_embeddings() {
    const double width = size({"hidden_size_per_layer_input"}, 0);
    if (width == 0) return;
    add_table(size({"vocab_size_per_layer_input"}) * model_.layers * width);
    add("layer inputs", Part::kFeedForward, hidden_,
        {{"per_layer_model_projection", model_.layers * width}});
    model_.other_parameters += width;
  }

  [[nodiscard]] double experts() const {
    return size({"num_local_experts", "n_routed_experts", "num_experts"}, 0);
  }

  [[nodiscard]] bool is_sparse(std::int64_t index) const {
    if (!config_.flag({"enable_moe_block"}, true) || experts() == 0) return false;
    const auto dense = config_.holder("mlp_only_layers").integers("mlp_only_layers");
    return index >= config_.size({"first_k_dense_replace"}, 0) &&
           index % config_.size({"moe_layer_freq"}, 1) == 0 &&
           (index + 1) % config_.size({"decoder_sparse_step"}, 1) == 0 &&
           std::ranges::find(dense, index) == dense.end();
  }

  void add_attention(double window, bool borrows_cache = false) {
    const double heads = size({"num_attention_heads", "n_head"});
    const bool is_global = is("gemma4_text") && std::isinf(window);
    const bool keys_are_values = is_global && config_.flag({"attention_k_eq_v"});
    // transformers saves the sizes of Gemma 4's full-attention layers in per_layer_config.
    const bool has_own_fields = is_global && !config_.given().has("per_layer_config");
    double head =
        has_own_fields ? size({"global_head_dim"}) : size({"head_dim", "attention_head_dim"}, 0);
    if (head == 0) head = hidden_ / heads;
    if (head != std::floor(head)) {
      config_.decline("head_dim", "is missing, and the heads do not divide the hidden size");
    }
    double kv_heads =
        size({"num_key_value_heads", "num_kv_heads", "n_head_kv"}, std::llround(heads));
    if (keys_are_values && has_own_fields) {
      kv_heads = size({"num_global_key_value_heads"}, std::llround(kv_heads));
    }
    if (config_.flag({"multi_query"}) && !config_.flag({"new_decoder_architecture"})) kv_heads = 1;
    if (std::fmod(heads, kv_heads) != 0) {
      config_.refuse("num_key_value_heads", "does not divide the number of heads");
    }
    const bool bias = !is("nemotron_h") && has_bias("attention_bias");
    const double keys = borrows_cache ? 0 : kv_heads * head;
    add("qkv", Part::kAttention, hidden_,
        {{attention_ + "q_proj", (family_.has(kOutputGate) ? 2 : 1) * heads * head},
         {attention_ + "k_proj", keys},
         {attention_ + "v_proj", keys_are_values ? 0 : keys}},
        bias || config_.flag({"qkv_bias"}, family_.has(kQkvBias)));
    add("attention out", Part::kAttention, heads * head, {{attention_ + "o_proj", hidden_}}, bias);
    if (family_.has(kHeadNorms)) {
      add_norm(head);
      if (!borrows_cache) add_norm(head);
    }
    if (family_.has(kWideNorms)) {
      add_norm(heads * head);
      add_norm(kv_heads * head);
    }
    if (is("gpt_oss")) model_.other_parameters += heads;
    outline_.add(Attention{1, heads, kv_heads, 2 * keys, 2 * head, 2 * head, window,
                           borrows_cache ? 2 * kv_heads * head : 0});
  }

  void add_latent_attention() {
    const double heads = size({"num_attention_heads"});
    const double latent = size({"kv_lora_rank"});
    const double rotary = size({"qk_rope_head_dim"});
    const double plain = size({"qk_nope_head_dim"});
    const double value = size({"v_head_dim"});
    const double rank = size({"q_lora_rank"}, 0);
    const bool bias = has_bias("attention_bias");
    add("latent down", Part::kAttention, hidden_,
        {{"self_attn.q_a_proj", rank}, {"self_attn.kv_a_proj_with_mqa", latent + rotary}}, bias);
    add("query up", Part::kAttention, rank > 0 ? rank : hidden_,
        {{rank > 0 ? "self_attn.q_b_proj" : "self_attn.q_proj", heads * (plain + rotary)}});
    add("kv up", Part::kAttention, latent, {{"self_attn.kv_b_proj", heads * (plain + value)}});
    add("attention out", Part::kAttention, heads * value, {{"self_attn.o_proj", hidden_}}, bias);
    if (rank > 0) add_norm(rank);
    add_norm(latent);
    outline_.add(Attention{1, heads, 1, latent + rotary, plain + rotary + value,
                           2 * latent + rotary, kUnlimited});
  }

  /// As in transformers, the recurrence's state is float32, and the convolution's has the model's
  /// dtype.
  void add_state(double values, double channels, double kernel) {
    model_.state_bytes += values * sizeof(float) + channels * kernel * model_.value_bytes();
    model_.recurrent_flops_per_token += kFlopsPerStateValue * values + 2 * channels * kernel;
    model_.other_parameters += channels * kernel;
  }

  void add_delta_rule() {
    const double heads = size({"linear_num_value_heads"});
    const double key = size({"linear_key_head_dim"});
    const double value = size({"linear_value_head_dim"});
    const double channels = 2 * size({"linear_num_key_heads"}) * key + heads * value;
    std::vector<Module> parts{{"linear_attn.in_proj_qkv", channels},
                              {"linear_attn.in_proj_z", heads * value},
                              {"linear_attn.in_proj_b", heads},
                              {"linear_attn.in_proj_a", heads}};
    if (is("qwen3_next")) {
      parts = {{"linear_attn.in_proj_qkvz", channels + heads * value},
               {"linear_attn.in_proj_ba", 2 * heads}};
    }
    add("recurrence in", Part::kAttention, hidden_, parts);
    add("recurrence out", Part::kAttention, heads * value, {{"linear_attn.out_proj", hidden_}});
    model_.other_parameters += 2 * heads;
    add_norm(value);
    add_state(heads * key * value, channels, size({"linear_conv_kernel_dim"}));
  }

  void add_mamba() {
    const double heads = size({"mamba_num_heads"});
    const double inner = heads * size({"mamba_head_dim"});
    const double state = size({"ssm_state_size"});
    const double channels = inner + 2 * size({"mamba_n_groups", "n_groups"}) * state;
    const bool bias = config_.flag({"use_bias"});
    add("recurrence in", Part::kAttention, hidden_, {{"mixer.in_proj", inner + channels + heads}},
        bias);
    add("recurrence out", Part::kAttention, inner, {{"mixer.out_proj", hidden_}}, bias);
    model_.other_parameters +=
        3 * heads + (config_.flag({"mamba_conv_bias", "use_conv_bias"}) ? channels : 0);
    add_norm(inner);
    add_state(inner * state, channels, size({"mamba_d_conv", "conv_kernel"}));
  }

  /// Adds a layer of Nemotron-H, which is just one of Mamba, attention, an MLP or experts.
  void add_mixer(const std::string& kind) {
    add_norms(1);
    if (kind == "M" || kind == "mamba" || kind == "linear_attention") return add_mamba();
    if (kind == "*" || kind == "attention" || kind == "full_attention")
      return add_attention(kUnlimited);
    if (kind == "-" || kind == "mlp")
      return add_feed_forward("", feed_forward_, hidden_, size({"intermediate_size"}));
    if (kind == "E" || kind == "moe") return add_experts();
    config_.decline(config_.which({"hybrid_override_pattern", "layers_block_type"}),
                    "has " + files::in_quotes(kind) + ", which is not known");
  }

  void add_feed_forward(const std::string& prefix, const std::string& module, double outer,
                        double inner, double copies = 1, double active = 1) {
    const bool bias = has_bias("mlp_bias") && (copies == 1 || is("gpt_oss"));
    add(prefix + "up", Part::kFeedForward, outer,
        {{module + "gate_proj", family_.has(kUngated) ? 0 : inner}, {module + "up_proj", inner}},
        bias, copies, active);
    add(prefix + "down", Part::kFeedForward, inner, {{module + "down_proj", outer}}, bias, copies,
        active);
  }

  void add_experts() {
    const double active = size({"num_experts_per_tok", "experts_per_token", "top_k_experts"});
    if (active > experts()) config_.refuse("num_experts_per_tok", "is above the number of experts");
    double inner = size({"moe_intermediate_size"}, 0);
    if (inner == 0) inner = size({"intermediate_size"});
    add("router", Part::kRouter, hidden_,
        {{feed_forward_ + "gate", experts()},
         {"mlp.shared_expert_gate", family_.has(kSharedGate) ? 1.0 : 0.0}},
        is("gpt_oss"));
    // Latent experts work on a narrower projection of the hidden state.
    const double latent = size({"moe_latent_size"}, 0);
    if (latent > 0) {
      const bool bias = has_bias("mlp_bias");
      add("latent in", Part::kFeedForward, hidden_, {{"mixer.fc1_latent_proj", latent}}, bias);
      add("latent out", Part::kFeedForward, latent, {{"mixer.fc2_latent_proj", hidden_}}, bias);
    }
    const std::string parent = is("gemma4_text") ? "" : feed_forward_;
    add_feed_forward("experts ", parent + "experts.0.", latent > 0 ? latent : hidden_, inner,
                     experts(), active);
    double shared =
        size({"moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"}, 0);
    if (shared == 0) shared = inner * size({"n_shared_experts"}, 0);
    if (shared > 0) add_feed_forward("shared ", feed_forward_ + "shared_experts.", hidden_, shared);
    if (is("gemma4_text")) {
      add_norms(4);
      model_.other_parameters += experts();
    }
  }

  const Family& family_;
  ConfigFields config_;
  Outline outline_;
  Model& model_ = outline_.model;
  double hidden_ = 0;
  // The starts of modules' names.
  std::string layer_;
  std::string attention_ = is("nemotron_h") ? "mixer." : "self_attn.";
  std::string feed_forward_ = is("nemotron_h") ? "mixer." : "mlp.";
};

/// Refuses sizes that are wrong in any family, so that nobody waits for transformers to say so.
void check_common_sizes(const Fields& config) {
  for (const std::string_view key :
       {"num_hidden_layers", "num_layers", "n_layer", "n_layers", "hidden_size", "d_model",
        "n_embd", "vocab_size", "intermediate_size", "num_attention_heads",
        "num_key_value_heads"}) {
    // Some families give a list, with a size for each layer, or 0 for a part that they lack.
    if (!config.has(key) || config.json(key).starts_with('[')) continue;
    const bool counts_layers = key.find("layer") != std::string_view::npos;
    const std::int64_t most = counts_layers ? kMostLayers : kLargestSize;
    if (config.count(key, 0) > most) config.refuse(key, "is above " + std::to_string(most));
  }
}

void add_omission(Model& model, const std::string& omission) {
  model.omission += (model.omission.empty() ? "" : "; ") + omission;
}

}  // namespace

Fields text_config_of(const Fields& config) {
  for (const char* key : {"text_config", "llm_config", "language_config"}) {
    if (config.has(key)) return config.object(key);
  }
  return config;
}

std::optional<DType> dtype_in(const Fields& config) {
  for (const Fields& holder : {text_config_of(config), config}) {
    const std::string_view key = holder.which({"dtype", "torch_dtype"});
    if (!holder.has(key)) continue;
    const std::string name = holder.text(key);
    if (name != "bfloat16" && name != "float16" && name != "float32") {
      holder.refuse(key, "must be bfloat16, float16 or float32");
    }
    return parse_dtype(name);
  }
  return {};
}

Outline read_config(const Fields& config, DType dtype) {
  const Fields text = text_config_of(config);
  check_common_sizes(text);
  if (config.has("model_type") && !text.has("model_type")) {
    throw UnknownModel(text.complaint("model_type", "is missing"));
  }
  Outline outline = Reader(text, dtype).read(config);
  Model& model = outline.model;
  if (config.has("vision_config")) {
    const double tower = vision_parameters(config.object("vision_config"), model.hidden);
    model.other_parameters += tower;
    if (tower == 0) add_omission(model, "the vision tower is not counted");
  }
  const auto is_encoder = [&](const std::string& key) {
    return config.is_object(key) && (key.starts_with("audio") || key.ends_with("encoder_config"));
  };
  if (std::ranges::any_of(config.keys(), is_encoder)) {
    add_omission(model, "the audio encoder is not counted");
  }
  return outline;
}

}  // namespace widelane::planning
