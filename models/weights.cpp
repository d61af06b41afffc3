#include <cmath>
#include <cstring>
#include <numbers>
#include <ranges>

#include <ATen/Functions.h>

#include <troupe/io/error.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/memory.hpp>
#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/ops.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

using Kind = ParameterSpec::Kind;

at::ScalarType scalar_type(std::string_view dtype) {
  if (dtype == "BF16") return at::kBFloat16;
  if (dtype == "F16") return at::kHalf;
  ensure(dtype == "F32", "weights are F32, BF16 or F16");
  return at::kFloat;
}

/// A flat tensor over memory that is not its own.
at::Tensor borrow(std::span<const std::byte> bytes, at::ScalarType type) {
  const auto count = static_cast<std::int64_t>(bytes.size() / at::elementSize(type));
  return at::from_blob(const_cast<std::byte*>(bytes.data()), {count}, type);
}

template <class To, class From>
std::span<To> span_as(std::span<From> bytes) {
  return {reinterpret_cast<To*>(bytes.data()), bytes.size() / sizeof(To)};
}

std::span<std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace

Weights::Weights(const ModelSpec& spec, Layout layout, at::Device device)
    : spec_(&spec), device_(device), tensors_(spec.parameters.size()), packed_(spec.parameters.size()) {
  for (std::size_t i = 0; i < spec.parameters.size(); ++i) {
    const auto& [kind, shape, input_major, frozen_row] = spec.parameters[i];
    if (layout == Layout::decoding && kind == Kind::projection && device.is_cpu()) {
      packed_[i].emplace(shape[input_major ? 1 : 0], shape[input_major ? 0 : 1]);
    } else {
      tensors_[i] = at::empty(shape, at::dtype(at::kFloat).device(device));
    }
  }
  for (const WeightSpec& weight : spec.weights) by_name_.emplace(weight.name, &weight);
}

std::pair<int, std::int64_t> Weights::locate(const std::string& name, std::string_view dtype, std::size_t offset,
                                             std::size_t bytes) const {
  const WeightSpec& weight = *by_name_.at(name);
  const std::size_t size = at::elementSize(scalar_type(dtype));
  ensure(offset + bytes <= weight.elements() * size, "a piece lies inside its tensor");
  return {weight.parameter, weight.first + static_cast<std::int64_t>(offset / size)};
}

// A sync comes here thousands of times, so float32 on the CPU gets by without ATen's dispatch.
void Weights::store(const std::string& name, std::string_view dtype, std::size_t offset,
                    std::span<const std::byte> bytes) {
  const auto [parameter, first] = locate(name, dtype, offset, bytes.size());
  if (auto& packed = packed_[parameter]) {
    const auto widened = dtype == "F32" ? at::Tensor() : borrow(bytes, scalar_type(dtype)).to(at::kFloat);
    packed->store(first, span_as<const float>(widened.defined() ? bytes_of(widened) : bytes),
                  spec_->parameters[parameter].input_major);
  } else if (dtype == "F32" && device_.is_cpu()) {
    cpu::copy_cold(bytes.data(), bytes.size(), &bytes_of(tensors_[parameter])[first * sizeof(float)]);
  } else {
    const auto piece = borrow(bytes, scalar_type(dtype));
    tensors_[parameter].detach().view(-1).narrow(0, first, piece.numel()).copy_(piece);
  }
}

void Weights::read(const std::string& name, std::string_view dtype, std::size_t offset,
                   std::span<std::byte> out) const {
  const auto [parameter, first] = locate(name, dtype, offset, out.size());
  if (const auto& packed = packed_[parameter]) {
    const auto piece = borrow(out, scalar_type(dtype));
    const auto values = dtype == "F32" ? piece : at::empty({piece.numel()}, at::kFloat);
    packed->read(first, span_as<float>(bytes_of(values)), spec_->parameters[parameter].input_major);
    piece.copy_(values);
  } else if (dtype == "F32" && device_.is_cpu()) {
    cpu::copy_cold(&bytes_of(tensors_[parameter])[first * sizeof(float)], out.size(), out.data());
  } else {
    const auto piece = borrow(out, scalar_type(dtype));
    piece.copy_(tensors_[parameter].detach().view(-1).narrow(0, first, piece.numel()));
  }
}

void Weights::populate() const {
  for (const auto& packed : std::views::reverse(packed_)) {
    if (packed) troupe::populate({static_cast<std::byte*>(packed->storage().data_ptr()), packed->storage().nbytes()});
  }
}

void Weights::load(std::span<const TensorSource> sources) {
  std::vector<std::byte> buffer(std::size_t{4} << 20);
  for (const TensorSource& source : sources) {
    for (std::size_t offset = 0; offset < source.bytes; offset += buffer.size()) {
      const auto piece = std::span(buffer).first(std::min(buffer.size(), source.bytes - offset));
      source.read(offset, piece);
      store(source.name, source.dtype, offset, piece);
    }
  }
}

TensorSources Weights::sources(const std::string& dtype, const std::string& prefix) const {
  TensorSources sources;
  for (const WeightSpec& weight : spec_->weights) {
    sources.push_back({{prefix + weight.name, dtype, weight.shape, weight.elements() * element_bytes(dtype)},
                       [this, &weight, dtype](std::size_t offset, std::span<std::byte> out) {
                         read(weight.name, dtype, offset, out);
                       }});
  }
  return sources;
}

at::Tensor Weights::project(Affine projection, const at::Tensor& x) const {
  const auto& packed = packed_[projection.weight];
  auto y = packed ? packed->multiply(x)
                  : troupe::linear(x, tensors_[projection.weight], spec_->parameters[projection.weight].input_major);
  if (projection.bias != no_parameter) y.add_(tensors_[projection.bias]);
  return y;
}

at::Tensor Weights::look_up(int table, const at::Tensor& ids) const {
  const auto& packed = packed_[table];
  return packed ? packed->rows(ids) : embed(tensors_[table], ids, spec_->parameters[table].frozen_row);
}

TensorSources cast(TensorSources tensors, const std::string& dtype) {
  for (TensorSource& tensor : tensors) {
    if (tensor.dtype == dtype) continue;
    const std::size_t from = element_bytes(tensor.dtype), to = element_bytes(dtype);
    tensor.read = [original = tensor, dtype, from, to](std::size_t offset, std::span<std::byte> out) {
      std::vector<std::byte> piece(out.size() / to * from);
      original.read(offset / to * from, piece);
      borrow(out, scalar_type(dtype)).copy_(borrow(piece, scalar_type(original.dtype)));
    };
    tensor.dtype = dtype;
    tensor.bytes = tensor.bytes / from * to;
  }
  return tensors;
}

TensorSources random_weights(const ModelSpec& spec, std::int64_t seed) {
  TensorSources sources;
  for (const WeightSpec& weight : spec.weights) {
    const auto value = [seed, tensor = std::ssize(sources), kind = spec.parameters[weight.parameter].kind,
                        deviation = spec.initial_std](std::int64_t element) {
      if (kind == Kind::scale || kind == Kind::bias) return kind == Kind::scale ? 1.0F : 0.0F;
      // Box-Muller.
      const double radius = std::sqrt(-2 * std::log1p(-random_uniform({seed, tensor, element, 0})));
      const double angle = 2 * std::numbers::pi * random_uniform({seed, tensor, element, 1});
      return static_cast<float>(deviation * radius * std::cos(angle));
    };
    sources.push_back({{weight.name, "F32", weight.shape, weight.elements() * sizeof(float)},
                       [value](std::size_t offset, std::span<std::byte> out) {
                         for (std::size_t i = 0; i < out.size(); i += sizeof(float)) {
                           const float number = value(static_cast<std::int64_t>((offset + i) / sizeof(float)));
                           std::memcpy(&out[i], &number, sizeof number);
                         }
                       }});
  }
  return sources;
}

}  // namespace troupe
