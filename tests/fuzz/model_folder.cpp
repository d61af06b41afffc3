// The input is a config.json, and perhaps a shard index and the header of the shard "s".

#include <fmt/ranges.h>

#include "support/target.hpp"
#include <troupe/models/families/family.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe::fuzz {
namespace {

constexpr std::size_t data_bytes = 1024;

std::string with_weights(std::string_view config) {
  std::vector<std::string> index, header;
  std::size_t end = 0;
  for (const WeightSpec& weight : read_spec(parse_json(config, "seed"), "seed").weights) {
    const std::size_t begin = std::exchange(end, end + 2 * weight.elements());
    index.push_back(fmt::format(R"("{}":"s")", weight.name));
    header.push_back(fmt::format(R"("{}":{{"dtype":"F16","shape":{},"data_offsets":[{},{}]}})", weight.name,
                                 weight.shape, begin, end));
  }
  return join({config, fmt::format(R"({{"weight_map":{{{}}}}})", fmt::join(index, ",")),
               fmt::format("{{{}}}", fmt::join(header, ","))});
}

}  // namespace

std::vector<std::string> seeds() {
  constexpr std::string_view gpt2 = R"({"model_type":"gpt2","vocab_size":2,"n_embd":2,"n_head":1,"n_layer":1,
"n_positions":2,"activation_function":"gelu","eos_token_id":[0,1]})";
  constexpr std::string_view qwen = R"({"model_type":"qwen3","vocab_size":2,"hidden_size":2,"intermediate_size":2,
"num_hidden_layers":1,"num_attention_heads":1,"num_key_value_heads":1,"head_dim":2,"max_position_embeddings":8,
"pad_token_id":1,"rope_scaling":{"rope_type":"yarn","factor":4.0,"low_freq_factor":1,"high_freq_factor":4}})";
  constexpr std::string_view smollm3 = R"({"model_type":"smollm3","vocab_size":2,"hidden_size":8,"intermediate_size":2,
"num_hidden_layers":2,"num_attention_heads":4,"no_rope_layers":[1,0],"use_sliding_window":true,"sliding_window":3,
"layer_types":["full_attention","sliding_attention"]})";
  return {std::string(smollm3), source_text("examples/tiny-model/config.json"),
          std::string(gpt2),    std::string(qwen),
          with_weights(gpt2),   with_weights(qwen)};
}

void run(std::string_view input) {
  static const fs::path folder =
      put_file("tokenizer.json", R"({"pre_tokenizer":{"type":"ByteLevel"},"model":{"vocab":{"a":0}}})").parent_path();
  const auto [config, index, header] = split<3>(input);
  put_file("config.json", config);
  if (!index.empty()) {
    put_file("model.safetensors.index.json", index);
    put_file("s", safetensors_of(header, std::string(data_bytes, 'x')));
  }
  const Model model = open_model(folder, !index.empty());
  require(model.spec.parameter_count() > 0, "a model has parameters");
  for (const std::int32_t id : model.end_tokens) require(id >= 0, "an end token is an id");
  for (const TensorSource& tensor : model.weights) {
    std::vector<std::byte> values(tensor.bytes);
    tensor.read(0, values);
  }
}

}  // namespace troupe::fuzz
