#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/packed_matrix.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {

PackedMatrix::PackedMatrix(std::int64_t outputs, std::int64_t inputs, const at::Tensor& storage)
    : outputs_(outputs),
      inputs_(inputs),
      panels_((storage.defined() ? storage : at::empty({stored_values(outputs, inputs)}, at::kFloat))
                  .view({-1, inputs, panel_width})) {
  if (outputs % panel_width != 0) panels_[-1].zero_();
}

std::int64_t PackedMatrix::stored_values(std::int64_t outputs, std::int64_t inputs) {
  return (outputs + panel_width - 1) / panel_width * panel_width * inputs;
}

std::int64_t PackedMatrix::offset(std::int64_t output, std::int64_t input) const {
  return (output / panel_width * inputs_ + input) * panel_width + output % panel_width;
}

template <class Copy>
void PackedMatrix::each_block(std::int64_t first, std::int64_t count, bool input_major, const Copy& copy) const {
  const std::int64_t end = first + count;
  TORCH_CHECK(first >= 0 && end <= outputs_ * inputs_, "PackedMatrix needs elements below ", outputs_ * inputs_,
              ", got ", first, " to ", end);
  auto* panels = panels_.data_ptr<float>();
  for (std::int64_t i = first; i < end;) {
    const std::int64_t output = input_major ? i % outputs_ : i / inputs_,
                       input = input_major ? i / outputs_ : i % inputs_;
    const std::int64_t inputs = input_major ? 1 : std::min(inputs_ - input, end - i);
    const std::int64_t in_panel = std::min({panel_width - output % panel_width, outputs_ - output, (end - i) / inputs});
    const std::int64_t outputs = input_major || inputs == inputs_ ? in_panel : 1;
    copy(i - first, panels + offset(output, input), outputs, inputs);
    i += outputs * inputs;
  }
}

void PackedMatrix::store(std::int64_t first, std::span<const float> values, bool input_major) {
  each_block(first, std::ssize(values), input_major,
             [&](std::int64_t index, float* packed, std::size_t outputs, std::size_t inputs) {
               if (inputs == 1) return void(std::copy_n(&values[index], outputs, packed));
               cpu::pack_rows(&values[index], outputs, inputs, packed);
             });
}

void PackedMatrix::read(std::int64_t first, std::span<float> values, bool input_major) const {
  each_block(first, std::ssize(values), input_major,
             [&](std::int64_t index, const float* packed, std::size_t outputs, std::size_t inputs) {
               if (inputs == 1) return void(std::copy_n(packed, outputs, &values[index]));
               cpu::unpack_rows(packed, outputs, inputs, &values[index]);
             });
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
  parallel_ranges(panels_.size(0), weights_per_thread / (inputs_ * panel_width),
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
