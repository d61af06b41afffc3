#include <ATen/ops/empty.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/matmul/cpu/loops.hpp>
#include <troupe/kernels/matmul/matmul.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

bool has_unit_stride(const at::Tensor& matrix) { return matrix.stride(0) == 1 || matrix.stride(1) == 1; }

/// MKL is hard to beat on Intel's processors. On the others it is no faster with AVX2, and leaves AVX-512 unused.
bool beats_mkl() { return __builtin_cpu_is("intel") == 0 && __builtin_cpu_supports("avx2") != 0; }

cpu::Matrix matrix_of(const at::Tensor& tensor, std::int64_t row, std::int64_t column) {
  const auto row_stride = tensor.stride(0), column_stride = tensor.stride(1);
  return {tensor.const_data_ptr<float>() + row * row_stride + column * column_stride,
          static_cast<std::size_t>(row_stride), static_cast<std::size_t>(column_stride)};
}

/// Takes [rows, depth] in bfloat16, and returns the pairs along its depth as if they were float32.
at::Tensor pairs_of(const at::Tensor& x) {
  const std::int64_t rows = x.size(0), depth = x.size(1);
  if (x.stride(1) == 1 && depth % 2 == 0 && x.stride(0) % 2 == 0 && x.storage_offset() % 2 == 0)
    return x.view(at::kFloat);
  const at::Tensor by_depth = x.stride(0) == 1 ? x.t() : x.t().contiguous();
  const auto pairs = at::empty({divide_up(depth, 2), rows}, at::kFloat);
  const auto* from = static_cast<const std::uint16_t*>(by_depth.const_data_ptr());
  parallel_rows(pairs.size(0), rows, [&](std::int64_t i) {
    const std::uint16_t* first = from + 2 * i * by_depth.stride(0);
    cpu::pair_up(first, 2 * i + 1 < depth ? first + by_depth.stride(0) : nullptr, rows,
                 static_cast<std::uint32_t*>(pairs.data_ptr()) + i * rows);
  });
  return pairs.t();
}

bool fits_cpu(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right) {
  return out.is_cpu() && out.scalar_type() == at::kFloat && out.stride(1) == 1 && has_unit_stride(left) &&
         has_unit_stride(right) && beats_mkl();
}

/// Multiplies bfloat16 into float32. Its factors are copied, as pairs or widened, so it halves the longest side until
/// they are small.
void narrow_matmul_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool accumulate) {
  constexpr std::int64_t max_values = 1 << 22;
  if (left.numel() <= max_values && right.numel() <= max_values) {
    if (left.dtype() == right.dtype() && multiplies_bfloat16() && fits_cpu(out, left, right))
      return cpu_matmul_into(out, left, right, accumulate);
    return matmul_into(out, widened(left), widened(right), accumulate);
  }
  const std::int64_t longest = std::max({left.size(0), left.size(1), right.size(1)});
  // An even cut leaves the pairs whole.
  const std::int64_t cut = longest / 4 * 2;
  for (const std::int64_t first : {std::int64_t{0}, cut}) {
    const auto half = [&](const at::Tensor& x, int side) { return x.slice(side, first, first == 0 ? cut : longest); };
    if (longest == left.size(0)) {
      narrow_matmul_into(half(out, 0), half(left, 0), right, accumulate);
    } else if (longest == right.size(1)) {
      narrow_matmul_into(half(out, 1), left, half(right, 1), accumulate);
    } else {
      narrow_matmul_into(out, half(left, 1), half(right, 0), accumulate || first > 0);
    }
  }
}

}  // namespace

bool multiplies_bfloat16() { return beats_mkl() && cpu::multiplies_pairs(); }

void cpu_matmul_into(const at::Tensor& out, const at::Tensor& given_left, const at::Tensor& given_right,
                     bool accumulate) {
  const bool has_pairs = given_left.scalar_type() == at::kBFloat16;
  TORCH_CHECK(given_left.dtype() == given_right.dtype() && given_left.size(1) == given_right.size(0) &&
                  (!has_pairs || cpu::multiplies_pairs()),
              "cpu_matmul_into cannot multiply ", given_left.toString(), given_left.sizes(), " by ",
              given_right.toString(), given_right.sizes());
  const at::Tensor left = has_pairs ? pairs_of(given_left) : given_left;
  const at::Tensor right = has_pairs ? pairs_of(given_right.t()).t() : given_right;
  const std::int64_t rows = left.size(0), depth = left.size(1), columns = right.size(1);
  TORCH_CHECK(out.size(0) == rows && out.size(1) == columns && out.stride(1) == 1 && has_unit_stride(left) &&
                  has_unit_stride(right),
              "cpu_matmul_into cannot put ", left.sizes(), " times ", right.sizes(), " into ", out.sizes());
  if (depth == 0 && !accumulate) out.zero_();
  if (rows == 0 || depth == 0 || columns == 0) return;
  // Each thread copies all of the side that is not divided, so the longer one is.
  const bool by_rows = rows > columns;
  const std::int64_t size = by_rows ? rows : columns, unit = by_rows ? 12 : panel_width;
  constexpr std::int64_t products_per_thread = 1 << 20;
  const std::int64_t grain = products_per_thread / (unit * depth * std::min(rows, columns));
  auto* output = out.data_ptr<float>();
  parallel_ranges(divide_up(size, unit), grain, [&](std::int64_t first, std::int64_t last) {
    const std::int64_t row = by_rows ? first * unit : 0, column = by_rows ? 0 : first * unit;
    const std::int64_t count = std::min(size, last * unit) - first * unit;
    cpu::matmul({.left = matrix_of(left, row, 0),
                 .right = matrix_of(right, 0, column),
                 .output = output + row * out.stride(0) + column,
                 .output_stride = static_cast<std::size_t>(out.stride(0)),
                 .rows = static_cast<std::size_t>(by_rows ? count : rows),
                 .depth = static_cast<std::size_t>(depth),
                 .columns = static_cast<std::size_t>(by_rows ? columns : count),
                 .accumulate = accumulate,
                 .has_pairs = has_pairs});
  });
}

void matmul_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool accumulate) {
  const bool narrow = left.scalar_type() == at::kBFloat16 || right.scalar_type() == at::kBFloat16;
  const bool wide_out = out.scalar_type() == at::kFloat;
  const Implementation chosen =
      choose(gpu::Op::matmul, out.options(),
             {.cpu = fits_cpu(out, left, right), .gpu = narrow && wide_out && left.dtype() == right.dtype()});
  if (chosen == Implementation::gpu) {
    gpu::matmul_into(out, left, right, accumulate);
  } else if (narrow && wide_out) {
    narrow_matmul_into(out, left, right, accumulate);
  } else if (narrow && out.is_cpu() && (!cpu_has_bfloat16() || beats_mkl())) {
    // It has LibTorch's roundings, and is several times as fast as its emulation.
    const auto wide = accumulate ? widened(out) : at::empty(out.sizes(), at::kFloat);
    matmul_into(wide, left, right, accumulate);
    out.copy_(wide);
  } else if (chosen == Implementation::cpu) {
    cpu_matmul_into(out, left, right, accumulate);
  } else {
    out.addmm_(left, right, accumulate ? 1 : 0);
  }
}

at::Tensor product(const at::Tensor& left, const at::Tensor& right) {
  auto out = at::empty({left.size(0), right.size(1)}, left.options());
  matmul_into(out, left, right);
  return out;
}

}  // namespace troupe
