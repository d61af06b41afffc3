#include <ATen/ops/zeros_like.h>

#include <troupe/models/forest_pass.hpp>
#include <troupe/models/heads/value.hpp>

namespace troupe {

at::Tensor score_rows(const Parameters& parameters, const Forest& forest, std::span<const std::int64_t> rows,
                      const PassOptions& options, const ValueSlopes& slopes) {
  const c10::NoGradGuard by_hand;
  const ModelSpec& spec = parameters.spec();
  TORCH_CHECK(spec.has_value_head, "score_rows needs a model with a value head");
  TORCH_CHECK((options.gradients != nullptr) == (slopes != nullptr),
              "score_rows needs both slopes and gradients, or neither");
  ForestPass pass(parameters, forest, rows, options);
  const at::Tensor hidden = pass.forward();
  const at::Tensor wide = hidden.to(at::kFloat), head = parameters.tensors()[spec.output].to(at::kFloat);
  at::Tensor values = pass.gather(wide.mul(head).sum(1)), dhidden;
  if (slopes) {
    at::Tensor dvalues = pass.own_part(slopes(values)).unsqueeze(1);
    // Every tensor-parallel rank has the whole head, and their terms are summed. So only the first has any.
    if (spec.tp_rank.index > 0) dvalues = at::zeros_like(dvalues);
    (*options.gradients)[spec.output].add_(wide.mul(dvalues).sum(0, /*keepdim=*/true));
    dhidden = dvalues.mul(head).to(hidden.scalar_type());
  }
  pass.finish(std::move(dhidden));
  return values;
}

}  // namespace troupe
