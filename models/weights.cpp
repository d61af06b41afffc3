#include <ranges>

#include <ATen/ops/empty.h>

#include <troupe/io/error.hpp>
#include <troupe/io/memory.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/kernels/matmul/cpu/loops.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

using gpu::borrow;

at::ScalarType scalar_type(std::string_view dtype) {
  if (dtype == "BF16") return at::kBFloat16;
  if (dtype == "F16") return at::kHalf;
  ensure(dtype == "F32", "weights are F32, BF16 or F16");
  return at::kFloat;
}

std::span<std::byte> bytes_of(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

/// How one parameter is stored.
struct Slot {
  Slot(const ModelSpec& spec, const ParameterSpec& parameter, const WeightOptions& options)
      : shape(parameter.shape),
        type(parameter.frozen ? options.frozen_type : options.trained_type),
        packed(options.layout == Layout::decoding && parameter.can_be_packed() && options.device.is_cpu()) {
    shape[0] = options.share.rows_of(parameter).length(shape[0]);
    if (packed && parameter.input_major) std::swap(shape[0], shape[1]);
    if (packed && (parameter.frozen || !spec.has_adapters())) type = options.packed_type;
    if (parameter.stays_float32) type = at::kFloat;
    values = packed ? PackedMatrix::stored_values(shape[0], shape[1], type, parameter.matrices())
                    : shape[0] * parameter.columns();
  }

  std::size_t bytes() const { return values * at::elementSize(type); }
  std::size_t padded_bytes() const { return (bytes() + 63) / 64 * 64; }

  std::vector<std::int64_t> shape;
  at::ScalarType type;
  bool packed;
  std::int64_t values;
};

}  // namespace

Weights::Weights(const ModelSpec& model, WeightOptions options)
    : Parameters(share_of(model, options.share.tp_rank, options.share.ep_rank), options.device),
      model_(&model),
      options_(std::move(options)) {
  if (options_.given != nullptr) adopt(*std::exchange(options_.given, nullptr));
  std::vector<std::pair<std::size_t, Slot>> slots;
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < tensors().size(); ++i) {
    if (!holds(i) || tensors()[i].defined() || packed_[i]) continue;
    bytes += slots.emplace_back(i, Slot(spec(), spec().parameters[i], options_)).second.padded_bytes();
  }
  if (options_.offload && device().is_cpu()) file_ = std::make_unique<SpillFile>(*options_.offload, bytes);
  at::Tensor parked;
  if (is_offloaded()) parked = file_ ? borrow(file_->bytes(), at::kByte) : gpu::pinned_bytes(device(), bytes);

  std::int64_t offset = 0;
  for (const auto& [i, slot] : slots) {
    const auto values = is_offloaded()
                            ? parked.narrow(0, offset, static_cast<std::int64_t>(slot.bytes())).view(slot.type)
                            : at::empty({slot.values}, at::dtype(slot.type).device(device()));
    offset += static_cast<std::int64_t>(slot.padded_bytes());
    if (slot.packed) {
      packed_[i].emplace(slot.shape[0], slot.shape[1], values, spec().parameters[i].matrices());
    } else {
      set(i, values.view(slot.shape));
    }
  }
  if (file_) file_->trim(file_->bytes());

  for (const WeightSpec& weight : model.weights) {
    if (!holds(weight.parameter)) continue;
    by_name_.emplace(options_.prefix + weight.name, Held{weight.parameter, pieces_of(model, weight, options_.share)});
  }
}

bool Weights::has_any_of(const TensorInfo& tensor) const {
  return std::ranges::any_of(by_name_.at(tensor.name).pieces,
                             [&](const Piece& piece) { return piece.window.within(tensor.window()).elements() > 0; });
}

at::Tensor Weights::stored(std::size_t parameter) const {
  const auto& packed = packed_[parameter];
  return (packed ? packed->storage() : tensors()[parameter]).view(-1);
}

at::Tensor Weights::runs(int parameter, std::int64_t first, std::int64_t count, std::int64_t rows) const {
  const at::Tensor from_first = stored(parameter).slice(0, first);
  return from_first.as_strided({rows, count / rows}, {spec().parameters[parameter].columns(), 1});
}

template <class Byte, class Copy>
void Weights::each_run(const TensorInfo& tensor, std::size_t offset, std::span<Byte> bytes, const Copy& copy) const {
  const Held& held = by_name_.at(tensor.name);
  const std::size_t size = element_bytes(tensor.dtype);
  const std::int64_t stride = spec().parameters[held.parameter].columns();
  ensure(offset + bytes.size() <= tensor.window().elements() * size, "a piece lies inside its tensor");
  for (const Piece& piece : held.pieces) {
    std::size_t start = 0, length = 0;
    std::int64_t first = 0, rows = 0;
    const auto flush = [&] {
      if (rows == 0) return;
      copy(held.parameter, piece.row * stride + piece.column + first, bytes.subspan(start * size, rows * length * size),
           rows);
    };
    for_each_run(tensor.window(), static_cast<std::int64_t>(offset / size),
                 static_cast<std::int64_t>(bytes.size() / size), piece.window, stride,
                 [&](std::size_t index, std::int64_t place, std::size_t count) {
                   if (device().is_cpu() || count != length || index != start + rows * length ||
                       place != first + rows * stride) {
                     flush();
                     std::tie(start, length, first, rows) = std::tuple(index, count, place, 0);
                   }
                   ++rows;
                 });
    flush();
  }
  if (file_) file_->trim(bytes_of(stored(held.parameter)));
}

// A sync comes here thousands of times, so the CPU gets by without ATen's dispatch where the types agree.
void Weights::store(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) {
  const at::ScalarType type = scalar_type(tensor.dtype);
  each_run(tensor, offset, bytes,
           [&](int parameter, std::int64_t first, std::span<const std::byte> run, std::int64_t rows) {
             const at::Tensor& values = tensors()[parameter];
             if (!device().is_cpu()) {
               const auto given = borrow(run, type);
               gpu::copy(runs(parameter, first, given.numel(), rows), given.view({rows, -1}));
             } else if (auto& packed = packed_[parameter]) {
               packed->store(first, borrow(run, type), spec().parameters[parameter].input_major);
             } else if (values.scalar_type() == type && !file_) {
               cpu::copy_cold(run.data(), run.size(), &bytes_of(values)[first * values.element_size()]);
             } else {
               copy_in(parameter, first, borrow(run, type).to(values.scalar_type()));
             }
           });
}

void Weights::read(const TensorInfo& tensor, std::size_t offset, std::span<std::byte> out) const {
  const at::ScalarType type = scalar_type(tensor.dtype);
  each_run(tensor, offset, out, [&](int parameter, std::int64_t first, std::span<std::byte> run, std::int64_t rows) {
    const at::Tensor& values = tensors()[parameter];
    if (!device().is_cpu()) {
      const auto wanted = borrow(run, type);
      gpu::copy(wanted.view({rows, -1}), runs(parameter, first, wanted.numel(), rows));
    } else if (const auto& packed = packed_[parameter]) {
      packed->read(first, borrow(run, type), spec().parameters[parameter].input_major);
    } else if (values.scalar_type() == type) {
      cpu::copy_cold(&bytes_of(values)[first * values.element_size()], run.size(), run.data());
    } else {
      const auto piece = borrow(run, type);
      piece.copy_(values.view(-1).narrow(0, first, piece.numel()));
    }
  });
}

void Weights::load(std::span<const TensorSource> sources) {
  std::vector<std::byte> buffer(std::size_t{4} << 20);
  for (const TensorSource& source : sources) {
    for (std::size_t offset = 0; has(source.name) && offset < source.bytes; offset += buffer.size()) {
      const auto piece = std::span(buffer).first(std::min(buffer.size(), source.bytes - offset));
      source.read(offset, piece);
      store(source, offset, piece);
    }
  }
}

TensorSources Weights::sources(const std::string& dtype, std::optional<Cut> rows, Subset subset) const {
  const Share share = options_.share.with_rows(rows.value_or(options_.share.trained_rows));
  TensorSources sources;
  for (const WeightSpec& weight : model_->weights) {
    const ParameterSpec& parameter = model_->parameters[weight.parameter];
    const bool is_a_copy = (!parameter.is_split() && share.tp_rank.index > 0) ||
                           (parameter.experts == 0 && share.trained_rows.count == 1 && share.ep_rank.index > 0);
    if (!holds(weight.parameter) || !parameter.is_in(subset) || is_a_copy) continue;
    for (const Piece& piece : pieces_of(*model_, weight, share)) {
      const std::string own = parameter.stays_float32 ? "F32" : dtype;
      const TensorInfo tensor{options_.prefix + weight.name, own, weight.shape,
                              piece.window.elements() * element_bytes(own), piece.window};
      sources.push_back({tensor, std::bind_front(&Weights::read, this, tensor)});
    }
  }
  return sources;
}

void Weights::populate() const {
  if (is_offloaded()) return;
  for (const auto& packed : std::views::reverse(packed_)) {
    if (packed) troupe::populate(bytes_of(packed->storage()));
  }
}

void Weights::zero() {
  for (std::size_t i = 0; i < tensors().size(); ++i) {
    // A new file has nothing else.
    if (holds(i) && !file_) stored(i).zero_();
  }
}

at::Tensor Weights::fetch(std::size_t parameter, std::int64_t first) const {
  auto rest = stored(parameter).slice(0, first);
  if (!is_offloaded()) return rest;
  const std::int64_t max_values = device().is_cpu() ? 1 << 20 : 1 << 24;
  auto copy = at::empty({std::min(rest.numel(), max_values)}, at::dtype(rest.scalar_type()).device(device()));
  copy_out(parameter, first, copy);
  return copy;
}

void Weights::copy_out(std::size_t parameter, std::int64_t first, const at::Tensor& to) const {
  const auto values = stored(parameter).narrow(0, first, to.numel());
  if (file_ && to.numel() > 0) return file_->read(bytes_of(values), bytes_of(to).data());
  to.copy_(values, /*non_blocking=*/true);
}

void Weights::copy_in(std::size_t parameter, std::int64_t first, const at::Tensor& from) {
  const auto values = stored(parameter).narrow(0, first, from.numel());
  if (file_ && from.numel() > 0) return file_->write(bytes_of(values), bytes_of(from).data());
  values.copy_(from, /*non_blocking=*/true);
}

void Weights::copy_from(const Weights& other, Subset subset) {
  for (std::size_t i = 0; i < tensors().size(); ++i) {
    if (!holds(i) || !other.holds(i) || !spec().parameters[i].is_in(subset)) continue;
    auto& packed = packed_[i];
    if (const auto& exact = other.packed_[i];
        packed && exact && packed->storage().dtype() != exact->storage().dtype()) {
      packed->quantize(*exact);
      if (other.file_) other.file_->trim(bytes_of(exact->storage()));
    } else if (other.is_offloaded()) {
      other.copy_out(i, 0, stored(i));
    } else {
      copy_in(i, 0, other.stored(i));
    }
  }
  gpu::synchronize(device());
}

std::size_t stored_bytes(const ModelSpec& spec, const ParameterSpec& parameter, const WeightOptions& options) {
  return Slot(spec, parameter, options).bytes();
}

TensorSources cast(TensorSources tensors, const std::string& wanted) {
  for (TensorSource& tensor : tensors) {
    const std::string dtype = stays_float32(tensor.name) ? "F32" : wanted;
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

}  // namespace troupe
