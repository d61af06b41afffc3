#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/searchsorted.h>

#include <troupe/kernels/experts/experts.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

/// Returns the sum of the rows of `x` that each row of `places` names.
at::Tensor sum_rows(const at::Tensor& x, const at::Tensor& places) {
  const std::int64_t rows = places.size(0), count = places.size(1), width = x.size(1);
  if (!x.is_cpu()) return x.index_select(0, places.view(-1)).view({rows, count, width}).sum(1);
  // The order of ATen's sum depends on the shape of the whole tensor.
  const at::Tensor wide = x.to(at::kFloat).contiguous(), sums = at::empty({rows, width}, at::kFloat);
  const auto* from = wide.const_data_ptr<float>();
  const auto* place = places.const_data_ptr<std::int64_t>();
  auto* to = sums.data_ptr<float>();
  parallel_rows(rows, count * width, [&](std::int64_t row) {
    float* sum = to + row * width;
    std::copy_n(from + place[row * count] * width, width, sum);
    for (std::int64_t i = 1; i < count; ++i)
      std::transform(sum, sum + width, from + place[row * count + i] * width, sum, std::plus());
  });
  return sums.to(x.scalar_type());
}

}  // namespace

Dispatch::Dispatch(const at::Tensor& choices, std::int64_t experts) {
  const auto [in_order, order] = choices.flatten().sort(/*stable=*/true, 0, /*descending=*/false);
  order_ = order;
  sources_ = order.div(choices.size(1), "floor");
  places_ = at::empty_like(order).scatter_(0, order, at::arange(order.size(0), order.options())).view_as(choices);
  ends_ = at::searchsorted(in_order, at::arange(1, experts + 1, order.options()), /*out_int32=*/true);
}

at::Tensor Dispatch::spread(const at::Tensor& x) const {
  const ManualGradient op({x});
  return op.result(x.index_select(0, sources_),
                   [places = places_](const at::Tensor& dy) { return Tensors{sum_rows(dy, places)}; });
}

at::Tensor Dispatch::sorted(const at::Tensor& values) const {
  return values.flatten().index_select(0, order_).unsqueeze(1);
}

at::Tensor Dispatch::combine(const at::Tensor& copies) const {
  const ManualGradient op({copies});
  return op.result(sum_rows(copies, places_),
                   [sources = sources_](const at::Tensor& dy) { return Tensors{dy.index_select(0, sources)}; });
}

}  // namespace troupe
