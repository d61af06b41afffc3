#include <ATen/ops/scalar_tensor.h>

#include <troupe/models/pass.hpp>

namespace troupe {

at::Tensor Embedding::forward(const Pass& pass) const {
  const Cut tp_rank = pass.spec().tp_rank;
  // Each tensor-parallel rank has some rows of the table.
  const std::int64_t first = tp_rank.first(pass.spec().vocabulary);
  at::Tensor x =
      pass.look_up(tokens, first == 0 ? pass.input().tokens : pass.input().tokens.sub(first), padding_token - first);
  // transformers rounds the scale to the model's type, and the models were trained so.
  if (scale != 1) x = x.mul(at::scalar_tensor(scale, x.scalar_type()).item());
  if (positions != no_parameter && tp_rank.index == 0) x = x.add(pass.look_up(positions, pass.input().positions));
  return pass.sum_over_ranks(x);
}

}  // namespace troupe
