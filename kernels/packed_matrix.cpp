#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/packed_matrix.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {

PackedMatrix::PackedMatrix(std::int64_t outputs, std::int64_t inputs)
    : outputs_(outputs),
      inputs_(inputs),
      panels_(at::empty({(outputs + panel_width - 1) / panel_width, inputs, panel_width}, at::kFloat)) {
  if (outputs % panel_width != 0) panels_[-1].zero_();
}

std::int64_t PackedMatrix::offset(std::int64_t output, std::int64_t input) const {
  return (output / panel_width * inputs_ + input) * panel_width + output % panel_width;
}

void PackedMatrix::store(std::int64_t first, std::span<const float> values, bool input_major) {
  const std::int64_t end = first + std::ssize(values);
  TORCH_CHECK(first >= 0 && end <= outputs_ * inputs_, "PackedMatrix::store needs elements below ", outputs_ * inputs_,
              ", got ", first, " to ", end);
  auto* panels = panels_.data_ptr<float>();
  const std::int64_t panel_size = inputs_ * panel_width;
  for (std::int64_t i = first; i < end;) {
    const float* from = &values[i - first];
    if (!input_major && i % panel_size == 0 && i + panel_size <= end) {
      cpu::pack_panel(from, inputs_, panels + i);
      i += panel_size;
    } else if (input_major) {
      const std::int64_t output = i % outputs_;
      const std::int64_t count = std::min({panel_width - output % panel_width, outputs_ - output, end - i});
      std::copy_n(from, count, panels + offset(output, i / outputs_));
      i += count;
    } else {
      const std::int64_t count = std::min(inputs_ - i % inputs_, end - i);
      float* to = panels + offset(i / inputs_, i % inputs_);
      for (std::int64_t k = 0; k < count; ++k) to[k * panel_width] = from[k];
      i += count;
    }
  }
}

at::Tensor PackedMatrix::multiply(const at::Tensor& x) const {
  TORCH_CHECK(x.dim() == 2 && x.size(1) == inputs_, "PackedMatrix needs [rows, ", inputs_, "], got ", x.sizes());
  const auto input = x.contiguous();
  auto output = at::empty({x.size(0), outputs_}, x.options());
  const cpu::PackedProduct product{.input = input.const_data_ptr<float>(),
                                   .panels = panels_.const_data_ptr<float>(),
                                   .output = output.data_ptr<float>(),
                                   .rows = static_cast<std::size_t>(x.size(0)),
                                   .depth = static_cast<std::size_t>(inputs_),
                                   .columns = static_cast<std::size_t>(outputs_)};
  constexpr std::int64_t weights_per_thread = 1 << 15;
  at::parallel_for(0, panels_.size(0), std::max<std::int64_t>(1, weights_per_thread / (inputs_ * panel_width)),
                   [&](std::int64_t first, std::int64_t last) { cpu::packed_matmul(product, first, last); });
  return output;
}

at::Tensor PackedMatrix::rows(const at::Tensor& ids) const {
  auto output = at::empty({ids.size(0), inputs_}, at::kFloat);
  const auto id = ids.accessor<std::int64_t, 1>();
  for (std::int64_t i = 0; i < ids.size(0); ++i) {
    TORCH_CHECK(id[i] >= 0 && id[i] < outputs_, "PackedMatrix::rows needs ids below ", outputs_, ", got ", id[i]);
    const float* from = panels_.const_data_ptr<float>() + offset(id[i], 0);
    float* to = output.data_ptr<float>() + i * inputs_;
    for (std::int64_t input = 0; input < inputs_; ++input) to[input] = from[input * panel_width];
  }
  return output;
}

}  // namespace troupe
