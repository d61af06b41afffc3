#include <ATen/ops/empty.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/matmul/cpu/loops.hpp>
#include <troupe/kernels/matmul/packed_matrix.hpp>
#include <troupe/kernels/matmul/row_groups.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

cpu::Stored stored_as(at::ScalarType type) {
  if (type == at::kBFloat16) return cpu::Stored::bfloat16;
  if (type == at::kHalf) return cpu::Stored::float16;
  if (type == at::kChar) return cpu::Stored::int8;
  TORCH_CHECK(type == at::kFloat, "PackedMatrix cannot hold ", type);
  return cpu::Stored::float32;
}

std::int64_t panels_for(std::int64_t outputs) { return divide_up(outputs, panel_width); }

}  // namespace

PackedMatrix::PackedMatrix(std::int64_t outputs, std::int64_t inputs, const at::Tensor& storage, std::int64_t groups)
    : outputs_(outputs), inputs_(inputs), group_outputs_(outputs / groups) {
  const std::int64_t panels = groups * panels_for(group_outputs_);
  panels_ = storage.view({panels, storage.numel() / std::max<std::int64_t>(1, panels)});
  if (group_outputs_ % panel_width != 0) panels_.unflatten(0, {groups, panels / groups}).select(1, -1).zero_();
}

std::int64_t PackedMatrix::stored_values(std::int64_t outputs, std::int64_t inputs, at::ScalarType type,
                                         std::int64_t groups) {
  return groups * panels_for(outputs / groups) *
         static_cast<std::int64_t>(cpu::panel_bytes(stored_as(type), inputs) / at::elementSize(type));
}

std::byte* PackedMatrix::address(std::int64_t output, std::int64_t input) const {
  const std::int64_t own = output % group_outputs_;
  const std::int64_t panel = output / group_outputs_ * panels_for(group_outputs_) + own / panel_width;
  const std::int64_t index = panel * panels_.size(1) + input * panel_width + own % panel_width;
  return static_cast<std::byte*>(panels_.data_ptr()) + index * panels_.element_size();
}

template <class Copy>
void PackedMatrix::each_block(std::int64_t first, std::int64_t count, bool input_major, const Copy& copy) const {
  const std::int64_t end = first + count;
  TORCH_CHECK(first >= 0 && end <= outputs_ * inputs_, "PackedMatrix needs elements below ", outputs_ * inputs_,
              ", got ", first, " to ", end);
  TORCH_CHECK(panels_.scalar_type() != at::kChar, "a PackedMatrix in int8 is not stored or read in pieces");
  for (std::int64_t i = first; i < end;) {
    const std::int64_t output = input_major ? i % outputs_ : i / inputs_,
                       input = input_major ? i / outputs_ : i % inputs_;
    const std::int64_t inputs = input_major ? 1 : std::min(inputs_ - input, end - i);
    const std::int64_t own = output % group_outputs_;
    const std::int64_t in_panel = std::min({panel_width - own % panel_width, group_outputs_ - own, (end - i) / inputs});
    const std::int64_t outputs = input_major || inputs == inputs_ ? in_panel : 1;
    copy(i - first, address(output, input), outputs, inputs);
    i += outputs * inputs;
  }
}

void PackedMatrix::store(std::int64_t first, const at::Tensor& values, bool input_major) {
  const at::Tensor given = values.dtype() == panels_.dtype() ? values : values.to(at::kFloat);
  const auto* from = static_cast<const std::byte*>(given.const_data_ptr());
  each_block(first, given.numel(), input_major,
             [&](std::int64_t index, std::byte* packed, std::size_t outputs, std::size_t inputs) {
               cpu::pack_rows(from + index * given.element_size(), given.dtype() == at::kFloat, outputs, inputs,
                              stored_as(panels_.scalar_type()), packed);
             });
}

void PackedMatrix::read(std::int64_t first, const at::Tensor& values, bool input_major) const {
  const bool is_direct = values.dtype() == panels_.dtype() || values.dtype() == at::kFloat;
  const at::Tensor out = is_direct ? values : at::empty(values.sizes(), at::kFloat);
  auto* to = static_cast<std::byte*>(out.data_ptr());
  each_block(first, out.numel(), input_major,
             [&](std::int64_t index, const std::byte* packed, std::size_t outputs, std::size_t inputs) {
               cpu::unpack_rows(stored_as(panels_.scalar_type()), packed, outputs, inputs,
                                to + index * out.element_size(), out.dtype() == at::kFloat);
             });
  if (!is_direct) values.copy_(out);
}

void PackedMatrix::quantize(const PackedMatrix& exact) {
  TORCH_CHECK(panels_.scalar_type() == at::kChar && exact.panels_.scalar_type() != at::kChar &&
                  exact.outputs_ == outputs_ && exact.inputs_ == inputs_,
              "PackedMatrix::quantize goes from floats to int8, in one shape");
  const cpu::Stored type = stored_as(exact.panels_.scalar_type());
  parallel_rows(panels_.size(0), panels_.size(1), [&](std::int64_t panel) {
    const std::int64_t each = panels_for(group_outputs_),
                       output = panel / each * group_outputs_ + panel % each * panel_width;
    cpu::quantize_panel(type, exact.address(output, 0), inputs_, address(output, 0));
  });
}

at::Tensor PackedMatrix::multiply(const at::Tensor& x, const at::Tensor& ends) const {
  TORCH_CHECK(x.dim() == 2 && x.size(1) == inputs_, "PackedMatrix needs [rows, ", inputs_, "], got ", x.sizes());
  const auto input = x.contiguous();
  auto output = at::empty({x.size(0), group_outputs_}, x.options());
  if (inputs_ == 0 || outputs_ == 0) return output.zero_();
  const auto multiply_panels = [&](GroupRows rows, std::int64_t first, std::int64_t last) {
    cpu::packed_matmul({.input = input.const_data_ptr<float>() + rows.first * inputs_,
                        .panels = address(rows.group * group_outputs_, 0),
                        .type = stored_as(panels_.scalar_type()),
                        .output = output.data_ptr<float>() + rows.first * group_outputs_,
                        .rows = static_cast<std::size_t>(rows.count),
                        .depth = static_cast<std::size_t>(inputs_),
                        .columns = static_cast<std::size_t>(group_outputs_)},
                       first, last);
  };
  constexpr std::int64_t weights_per_thread = 1 << 15;
  const std::int64_t each = panels_for(group_outputs_);
  const std::vector<GroupRows> groups = ends.defined() ? rows_by_group(ends) : std::vector{GroupRows{0, 0, x.size(0)}};
  // Reading the weights takes most of the time, so the threads divide the panels of the groups that have rows.
  parallel_ranges(std::ssize(groups) * each, weights_per_thread / (inputs_ * panel_width),
                  [&](std::int64_t first, std::int64_t last) {
                    for (std::int64_t i = first / each; i * each < last; ++i)
                      multiply_panels(groups[i], std::max(first, i * each) - i * each, std::min(last - i * each, each));
                  });
  return output;
}

at::Tensor PackedMatrix::rows(const at::Tensor& ids) const {
  auto output = at::empty({ids.size(0), inputs_}, at::kFloat);
  const auto id = ids.accessor<std::int64_t, 1>();
  for (std::int64_t i = 0; i < ids.size(0); ++i) {
    TORCH_CHECK(id[i] >= 0 && id[i] < outputs_, "PackedMatrix::rows needs ids below ", outputs_, ", got ", id[i]);
    float* to = output.data_ptr<float>() + i * inputs_;
    cpu::unpack_rows(stored_as(panels_.scalar_type()), address(id[i], 0), 1, inputs_, to, /*is_float=*/true);
    if (panels_.scalar_type() != at::kChar) continue;
    const std::int64_t column = id[i] % panel_width;
    const auto* scales = reinterpret_cast<const float*>(address(id[i] - column, inputs_)) + column;
    for (std::int64_t input = 0; input < inputs_; ++input) to[input] *= scales[input / scale_depth * panel_width];
  }
  return output;
}

}  // namespace troupe
