#include <ATen/ops/cat.h>

#include <troupe/models/over_ranks.hpp>
#include <troupe/models/split_sequences.hpp>

namespace troupe {

at::Tensor SplitSequences::exchange(const at::Tensor& rows) const {
  const std::vector each(group_.size(), rows.size(0) / group_.size());
  return all_to_all(group_, rows, {each, each});
}

at::Tensor SplitSequences::to_heads(Tensors parts) const {
  for (at::Tensor& part : parts) part = part.unflatten(1, {group_.size(), -1}).transpose(0, 1);
  return exchange(at::cat(parts, 2).flatten(0, 1));
}

at::Tensor SplitSequences::to_rows(const at::Tensor& result) const {
  return exchange(result).unflatten(0, {group_.size(), -1}).transpose(0, 1).flatten(1);
}

at::Tensor SplitSequences::attend(const Attention& module, const Recomputable& qkv) {
  const auto [heads, kv_heads, dim] = module.shape;
  // With more ranks than KV heads, several ranks get the same one.
  const std::int64_t ranks = group_.size(), copies = std::max<std::int64_t>(1, ranks / kv_heads);
  Tensors parts = qkv.value.split_with_sizes({heads * dim, kv_heads * dim, kv_heads * dim}, 1);
  for (at::Tensor& part : std::span(parts).subspan(1))
    part = part.unflatten(1, {kv_heads, 1, dim}).expand({-1, -1, copies, -1}).flatten(1);
  Attention own = module;
  own.shape = {heads / ranks, kv_heads * copies / ranks, dim};
  return to_rows(whole_.attend(own, to_heads(std::move(parts))));
}

at::Tensor SplitSequences::recur(const GatedDelta& module, const DeltaInput& input) {
  const std::vector widths{module.shape.key_width(), module.shape.key_width(), module.shape.value_width()};
  Tensors filters = input.filter.split_with_sizes(widths);
  for (at::Tensor& filter : filters) filter = filter.unflatten(0, {group_.size(), -1})[group_.rank()];
  const Tensors gates = to_heads({input.log_decay, input.beta}).chunk(2, 1);
  GatedDelta own = module;
  own.keep_share_of({group_.rank(), group_.size()});
  return to_rows(whole_.recur(own, {to_heads(input.qkv.split_with_sizes(widths, 1)), at::cat(filters),
                                    gates[0].contiguous(), gates[1].contiguous()}));
}

}  // namespace troupe
