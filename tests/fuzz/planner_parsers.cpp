// The planner's readers: of models, of machines and of traces.
#include <array>
#include <map>

#include "parsers.hpp"
#include "store/replay.hpp"
#include "widelane/files.hpp"
#include "widelane/plan.hpp"

namespace widelane::fuzzing {
namespace {

namespace fs = std::filesystem;

std::string golden_config() { return golden_path("kv/model/config.json"); }

void ask_everything(PlanOptions options) {
  options.insert({{"model", golden_config()}, {"machine", "2x4090"}, {"tokens", "3000"}});
  for (const char* question : {"batch", "offload", "split"}) plan(question, options);
  options["link"] = "10Gbps";
  plan("fetch", options);
}

void read_model_file(const Bytes& bytes) { ask_everything({{"model", written(bytes)}}); }

/// A config of four layers. The fields that it leaves out take the family's defaults.
std::string config_of(const std::string& type, const std::string& fields = R"("vocab_size": 64)") {
  return R"({"model_type": ")" + type + R"(", "num_hidden_layers": 4, )" + fields + "}";
}

Seeds configs() {
  std::vector<std::string> all;
  for (const char* type : {"deepseek_v3", "falcon", "gemma3_text", "gpt2", "gpt_oss", "mixtral",
                           "olmo3", "qwen2_moe", "qwen3_next", "starcoder2"})
    all.push_back(config_of(type));
  all.push_back(config_of("nemotron_h", R"("hybrid_override_pattern": "M*E-")"));
  all.push_back(config_of("gemma4_text", R"("num_kv_shared_layers": 1, "per_layer_config":
      {"3": {"head_dim": 512, "num_key_value_heads": 2}})"));
  all.push_back(R"({"model_type": "qwen3_vl", "text_config": )" + config_of("qwen3_vl_text") +
                R"(, "vision_config": {"model_type": "qwen3_vl", "depth": 2, "hidden_size": 64,
      "intermediate_size": 64, "in_channels": 3, "patch_size": 16, "temporal_patch_size": 2,
      "spatial_merge_size": 2, "out_hidden_size": 64, "num_position_embeddings": 16,
      "deepstack_visual_indexes": [1]}})");
  return both(golden("kv", "config.json"), texts(all));
}

Seeds quantisations() {
  return texts({
      R"({"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules":
          ["lm_head", "model.layers.0*", "re:.*(q|k)_proj$"], "quantized_layers": {"mlp":
          {"quant_algo": "W4A16_AWQ", "group_size": 64}}}})",
      R"({"quant_method": "compressed-tensors", "ignore": ["re:.*\\.[0-2]\\.mlp"], "config_groups":
          {"a": {"targets": ["Linear", "o_proj"], "weights": {"num_bits": 4, "group_size": 128,
          "symmetric": false, "block_structure": [8, 8]}}}, "kv_cache_scheme": {"num_bits": 8}})",
      R"({"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": {"-:.*attn.*": {}}})",
      R"({"quant_method": "auto-round", "bits": 4, "extra_config": {"lm_head": {"bits": 8}}})",
      R"({"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"})",
      R"({"quant_method": "mlx", "bits": 4, "group_size": 64, "model.embed_tokens": false})",
      R"({"quant_method": "bitsandbytes", "load_in_4bit": true})",
      R"({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})",
  });
}

/// A scheme that names its method goes into the config, and any other into Model Optimizer's file.
void read_quantisation(const Bytes& bytes) {
  const std::string scheme = to_text(bytes);
  const bool is_in_config = scheme.find("quant_method") != std::string::npos;
  fs::remove_all(scratch() / "quantised");
  const std::string field = R"("quantization_config": )" + (is_in_config ? scheme : "null");
  written(to_bytes(config_of("mixtral", field)), "quantised/config.json");
  if (!is_in_config) written(bytes, "quantised/hf_quant_config.json");
  plan("fetch", {{"model", scratch() / "quantised"}, {"tokens", "3000"}, {"link", "10Gbps"}});
}

/// A safetensors file with one small tensor of each role.
std::vector<Bytes> checkpoints() {
  std::string header;
  int end = 0;
  for (const char* name :
       {"model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight",
        "model.layers.3.eh_proj.weight", "visual.blocks.0.w", "lm_head.weight"}) {
    header += (end == 0 ? "{\"" : ",\"") + std::string(name) +
              R"(":{"dtype":"F32","shape":[2,2],"data_offsets":[)" + std::to_string(end) + "," +
              std::to_string(end + 16) + "]}";
    end += 16;
  }
  header += '}';
  const std::uint64_t length = header.size();
  const std::string start(reinterpret_cast<const char*>(&length), sizeof length);
  return {to_bytes(start + header + std::string(end, '\0'))};
}

/// The input is a folder's shard index if it starts as one, and otherwise its only weights file.
void read_checkpoint(const Bytes& bytes) {
  const fs::path folder = scratch() / "checkpoint";
  fs::remove_all(folder);
  written(contents_of(golden_config()), "checkpoint/config.json");
  if (to_text(bytes).starts_with("{\"")) {
    for (const char* shard : {"1.safetensors", "2.safetensors"})
      fs::copy(golden_path("packs/shards") / shard, folder);
    written(bytes, "checkpoint/model.safetensors.index.json");
  } else {
    written(bytes, "checkpoint/model.safetensors");
  }
  ask_everything({{"model", folder}});
  static_cast<void>(TensorFile(folder));
}

/// What the Python package says of a model that it has fetched or measured.
Seeds descriptions() {
  const std::string config = R"({"source": "a/b", "config": )" + config_of("llama");
  return texts({config + R"(, "tensors_origin": "the hub", "tensors": [
      {"name": "model.layers.0.mlp.up_proj.weight", "type": "F16", "rank": 2, "bytes": 9e8},
      {"name": "lm_head.weight", "type": "I32", "rank": 2, "bytes": 4096}]})",
                config + R"(, "measured": {"type": "own", "omission": "", "ties_embeddings": true,
      "layers": 2, "hidden": 64, "other_parameters": 900, "embedding_parameters": 640, "norms": 5,
      "state_bytes": 256, "state_values": 64, "matrices": [
      {"name": "layers.0.q", "part": "attention", "inputs": 64, "outputs": 64, "experts": 1,
       "active": 1, "uses": 1},
      {"name": "layers.1.up", "part": "mlp", "inputs": 64, "outputs": 96, "experts": 8,
       "active": 2, "uses": 1},
      {"name": "head", "part": "head", "inputs": 64, "outputs": 10, "experts": 1, "active": 1,
       "uses": 1}],
      "attention": [{"heads": 4, "kv_heads": 2, "cached_values": 64, "head_values": 32,
       "decoding_head_values": 32, "window": 16, "borrowed_values": 0, "stride": 4, "selected": 8}],
      "unfinished_groups": [{"tokens": 4, "entry_values": 8, "has_entry": true,
       "buffered_values": 8}]}})"});
}

/// A model of one layer, with the given metadata and tensors besides those that every model has.
Bytes gguf_file(std::map<std::string, std::uint32_t> sizes, std::vector<std::string> tensors) {
  Bytes bytes;
  const auto put = [&](auto number) {
    for (const std::byte each : std::as_bytes(std::span(&number, 1))) bytes.push_back(each);
  };
  const auto put_text = [&](std::string_view text) {
    put(std::uint64_t{text.size()});
    for (const char letter : text) put(letter);
  };
  sizes.insert({{"block_count", 1}, {"embedding_length", 32}, {"attention.head_count", 2}});
  tensors.insert(tensors.end(), {"token_embd", "blk.0.attn_output"});
  for (const char letter : std::string_view("GGUF")) put(letter);
  put(std::uint32_t{3});
  put(std::uint64_t{tensors.size()});
  put(std::uint64_t{sizes.size() + 1});
  put_text("general.architecture");
  put(std::uint32_t{8});  // A string.
  put_text("gemma3");
  for (const auto& [key, size] : sizes) {
    put_text("gemma3." + key);
    put(std::array<std::uint32_t, 5>{9, 4, 1, 0, size});  // A list of one 32-bit number.
  }
  for (const std::string& name : tensors) {
    put_text(name + ".weight");
    put(std::uint32_t{3});
    put(std::array<std::uint64_t, 3>{32, 1, 2});
    put(std::uint32_t{2});  // Q4_0.
    put(std::uint64_t{0});
  }
  bytes.resize(bytes.size() + 64);
  return bytes;
}

std::vector<Bytes> gguf_files() {
  return {gguf_file({{"attention.sliding_window", 8}, {"expert_used_count", 1}},
                    {"blk.0.ffn_up_exps", "blk.0.attn_norm", "output"}),
          gguf_file({{"ssm.conv_kernel", 4}, {"ssm.inner_size", 8}, {"ssm.state_size", 4}},
                    {"blk.0.ssm_conv1d"}),
          gguf_file({{"attention.kv_lora_rank", 8},
                     {"rope.dimension_count", 4},
                     {"attention.indexer.key_length", 4},
                     {"attention.indexer.top_k", 64},
                     {"attention.indexer.head_count", 2}},
                    {"blk.0.indexer.attn_k"})};
}

/// The golden file, and one with the fields for unlike cards and a network.
Seeds machines() {
  const std::string processor = R"({"name": "a", "flops_per_second": 1e14, "bytes_per_second": 9e11,
      "memory_bytes": 2e10, "multiprocessors": 64})";
  const std::string card = R"({"gpu": )" + processor + R"(, "to_gpu": {"bytes_per_second": 1e10,
      "duplex_bytes_per_second": 8e9}})";
  return both(golden("", "machine-v1.json"),
              texts({R"({"widelane_machine": 1, "python_layer_seconds": 1e-4, "nics": 2, "network":
                  {"bytes_per_second": 1e9}, "cpu": )" +
                     processor + R"(, "cards": [)" + card + "," + card + "]}"}));
}

Seeds traces() {
  return texts({R"({"timestamp": 0, "input_length": 700, "output_length": 5, "hash_ids": [0, 1]}
{"timestamp": 90, "input_length": 1200, "output_length": 1, "hash_ids": [0, 2, 3]}
)"});
}

void read_trace(const Bytes& bytes) {
  storage::replay(written(bytes), {"ram:400KiB"},
                  {{"model", golden_config()}, {"gpu", "H100"}, {"nodes", "2"}}, false);
}

}  // namespace

std::vector<Parser> planner_parsers() {
  return {
      {"config", configs(), read_model_file},
      {"checkpoint", both(checkpoints, golden("packs/shards", ".json")), read_checkpoint},
      {"quantisation", quantisations(), read_quantisation},
      {"gguf", gguf_files, read_model_file},
      {"description", descriptions(),
       [](const Bytes& bytes) { ask_everything({{"description", to_text(bytes)}}); }},
      {"machine", machines(),
       [](const Bytes& bytes) { ask_everything({{"machine", written(bytes)}}); }},
      {"trace", traces(), read_trace},
  };
}

}  // namespace widelane::fuzzing
