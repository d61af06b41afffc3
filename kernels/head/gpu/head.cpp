#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <troupe/kernels/gpu/support.hpp>
#include <troupe/kernels/head/head.hpp>
#include <troupe/kernels/matmul/matmul.hpp>

namespace troupe::gpu {
namespace {

using Method = HeadOptions::Method;
using simt::parts_of;

// A simt::SoftmaxPart has this many floats.
constexpr std::int64_t fields = 4;

/// Returns the size of the fewest parts of `whole` that are at most `limit`, as even as multiples of `unit` allow.
std::int64_t even_part(std::int64_t whole, std::int64_t limit, std::int64_t unit) {
  const std::int64_t units = std::max<std::int64_t>(1, parts_of(whole, unit));
  return parts_of(units, parts_of(units, std::max<std::int64_t>(1, limit / unit))) * unit;
}

template <class Tile>
class Head {
 public:
  Head(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets, double temperature,
       std::int64_t first_token, const HeadOptions& options)
      : hidden_(hidden.contiguous()),
        weight_(weight.contiguous()),
        targets_(targets),
        launch_(hidden),
        floats_(hidden.options().dtype(at::kFloat)),
        method_(options.method),
        scale_(static_cast<float>(1 / temperature)),
        first_token_(first_token),
        rows_(hidden.size(0)),
        vocabulary_(weight.size(0)),
        slice_(even_part(vocabulary_, options.slice_values / std::max<std::int64_t>(1, rows_), Tile::columns)),
        band_(even_part(rows_, options.band_bytes / (2 * hidden.size(1)), std::int64_t{Tile::cluster} * Tile::rows)) {
    TORCH_CHECK(
        targets.scalar_type() == at::kLong && weight.size(1) == hidden.size(1) && weight.dtype() == hidden.dtype(),
        "linear_cross_entropy cannot multiply ", hidden.sizes(), " by ", weight.sizes(), " in these types");
  }

  /// [parts, rows, fields]
  at::Tensor parts() const {
    auto all = at::empty({parts_of(vocabulary_, has_tiles() ? Tile::columns : slice_), rows_, fields}, floats_);
    auto* first_part = launch_.address<simt::SoftmaxPart>(all);
    if (has_tiles()) {
      each_band(0, vocabulary_, [&](const simt::HeadProduct& product, std::int64_t row) {
        return simt::TileSums<Tile>{product, first_part + row, rows_};
      });
      return all;
    }
    const auto buffer = at::empty({rows_, slice_}, floats_);
    for (std::int64_t first = 0; first < vocabulary_; first += slice_) {
      const auto logits = logits_of(first, buffer);
      if (method_ == Method::slices) {
        launch_(simt::SliceSums{window(0, rows_, first, logits.size(1)), launch_.values(buffer), slice_,
                                first_part + first / slice_ * rows_});
        continue;
      }
      const auto max = logits.amax(1), s = logits.sub(max.unsqueeze(1)).mul_(scale_), weights = s.exp();
      const auto target = logits.mul(is_target(first, logits.size(1))).sum(1);
      all[first / slice_].copy_(at::stack({max, weights.sum(1), weights.mul(s).sum(1), target}, 1));
    }
    return all;
  }

  /// Merges parts [parts, rows, fields] into [rows, fields]. It also returns the scores, which hold only if the parts
  /// cover the whole vocabulary.
  std::pair<at::Tensor, TokenScores> merge(const at::Tensor& parts) const {
    if (method_ == Method::plain && parts.size(0) > 0) {
      const auto each = parts.unbind(2);
      const auto max = each[0].amax(0), shift = at::where(each[1].eq(0), 0, each[0].sub(max).mul_(scale_));
      const auto sum = shift.exp().mul(each[1]).sum(0), target = each[3].sum(0);
      const auto weighted = shift.exp().mul(each[2].addcmul(shift, each[1])).sum(0);
      return {at::stack({max, sum, weighted, target}, 1),
              {target.sub(max).mul_(scale_).sub(sum.log()), sum.log().sub(weighted.div(sum))}};
    }
    const auto whole = at::zeros({rows_, fields}, floats_);
    const TokenScores scores{at::empty({rows_}, floats_), at::empty({rows_}, floats_)};
    if (method_ == Method::plain) {
      whole.select(1, 0).fill_(-INFINITY);
    } else {
      launch_(simt::MergeParts{launch_.address<simt::SoftmaxPart>(parts), parts.size(0), rows_, scale_,
                               launch_.address<simt::SoftmaxPart>(whole), launch_.floats(scores.logprob),
                               launch_.floats(scores.entropy)});
    }
    return {whole, scores};
  }

  /// Goes a slice at a time. It computes the slice's logits again, then their gradient, and from that the two products.
  void backward(const at::Tensor& whole, const TokenScores& dscores, HeadGradient& gradient) const {
    const simt::ScoreGradients scores{launch_.address<simt::SoftmaxPart>(whole), launch_.floats(dscores.logprob),
                                      launch_.floats(dscores.entropy)};
    const auto buffer = has_tiles() ? at::Tensor() : at::empty({rows_, slice_}, floats_);
    const auto dbuffer = hidden_.dtype() == at::kFloat ? buffer : at::empty({rows_, slice_}, hidden_.options());
    const auto dhidden = vocabulary_ > 0 ? at::empty(hidden_.sizes(), floats_) : at::zeros(hidden_.sizes(), floats_);
    for (std::int64_t first = 0; first < vocabulary_; first += slice_) {
      const std::int64_t count = std::min(slice_, vocabulary_ - first);
      const auto dlogits = dbuffer.narrow(1, 0, count);
      if (has_tiles()) {
        each_band(first, count, [&](const simt::HeadProduct& product, std::int64_t row) {
          return simt::TileGradient<Tile>{product,
                                          {scores.whole + row, scores.dlogprob + row, scores.dentropy + row},
                                          launch_.address<std::uint32_t>(dbuffer) + row * slice_ / 2,
                                          slice_ / 2};
        });
      } else if (const auto logits = logits_of(first, buffer); method_ == Method::slices) {
        launch_(simt::SliceGradient{
            {}, window(0, rows_, first, count), scores, launch_.values(buffer), launch_.values(dbuffer), slice_});
      } else {
        dlogits.copy_(plain_gradient(logits, is_target(first, count), whole, dscores));
      }
      troupe::matmul_into(dhidden, dlogits, weight_.narrow(0, first, count), /*accumulate=*/first > 0);
      if (!gradient.weight.defined()) continue;
      troupe::matmul_into(gradient.weight.narrow(0, first, count), dlogits.t(), hidden_, /*accumulate=*/true);
    }
    gradient.hidden = dhidden.to(hidden_.scalar_type());
  }

 private:
  bool has_tiles() const { return method_ == Method::tiles || method_ == Method::tall_tiles; }

  simt::LogitWindow window(std::int64_t row, std::int64_t rows, std::int64_t first, std::int64_t count) const {
    return {launch_.address<std::int64_t>(targets_) + row, first_token_ + first, static_cast<int>(rows),
            static_cast<int>(count), scale_};
  }

  /// Launches epilogue(product, its first row) over these tokens of the vocabulary.
  void each_band(std::int64_t first, std::int64_t count, const auto& epilogue) const {
    for (std::int64_t row = 0; row < rows_ && count > 0; row += band_) {
      const simt::HeadProduct product{launch_.address<void>(hidden_.slice(0, row)),
                                      launch_.address<void>(weight_.slice(0, first)), static_cast<int>(hidden_.size(1)),
                                      window(row, std::min(band_, rows_ - row), first, count)};
      driver()->launch(hidden_.device(), simt::HopperKernel{epilogue(product, row)});
    }
  }

  at::Tensor logits_of(std::int64_t first, const at::Tensor& buffer) const {
    auto logits = buffer.slice(1, 0, vocabulary_ - first);
    troupe::matmul_into(logits, hidden_, weight_.narrow(0, first, logits.size(1)).t());
    return logits;
  }

  at::Tensor is_target(std::int64_t first, std::int64_t count) const {
    return at::arange(first_token_ + first, first_token_ + first + count, targets_.options()).eq(targets_.unsqueeze(1));
  }

  at::Tensor plain_gradient(const at::Tensor& logits, const at::Tensor& onehot, const at::Tensor& whole,
                            const TokenScores& dscores) const {
    const auto each = whole.split(1, 1);
    const auto s = logits.sub(each[0]).mul_(scale_), p = s.exp().div_(each[1]);
    const auto of_entropy = s.sub(each[2].div(each[1])).mul_(p).mul_(dscores.entropy.unsqueeze(1));
    return p.neg().add_(onehot).mul_(dscores.logprob.unsqueeze(1)).sub_(of_entropy).mul_(scale_);
  }

  at::Tensor hidden_, weight_, targets_;
  Launch launch_;
  at::TensorOptions floats_;
  Method method_;
  float scale_;
  std::int64_t first_token_, rows_, vocabulary_;
  /// A slice has `slice_` tokens of the vocabulary, and a band has `band_` rows.
  std::int64_t slice_, band_;
};

}  // namespace

std::string why_no_tiles(std::int64_t width, c10::ScalarType type, c10::Device device) {
  if (device.is_cpu() || info(device).capability != 90) return "it needs a Hopper GPU";
  if (type != at::kBFloat16) return "it needs bfloat16";
  if (width % 8 != 0) return "it needs a hidden size that is a multiple of 8";
  return runs(Op::hopper_head, device) ? "" : "it has failed its check, as troupe doctor shows";
}

Method head_method(const at::Tensor& hidden, const at::Tensor& weight, bool use_tma) {
  const auto is_aligned = [](const at::Tensor& x) {
    return reinterpret_cast<std::uintptr_t>(x.const_data_ptr()) % 16 == 0;
  };
  if (use_tma && why_no_tiles(hidden.size(1), hidden.scalar_type(), hidden.device()).empty() && is_aligned(hidden) &&
      is_aligned(weight)) {
    return Method::tiles;
  }
  return choose(Op::sliced_head, hidden.options()) == Implementation::gpu ? Method::slices : Method::plain;
}

TokenScores linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                                 double temperature, HeadGradient* gradient, const VocabularyShard& shard,
                                 const HeadOptions& options) {
  const at::NoGradGuard by_hand;
  const auto score = [&]<class Tile>(Tile /*shape*/) {
    const Head<Tile> head(hidden, weight, targets, temperature, shard.first, options);
    auto [whole, scores] = head.merge(head.parts());
    if (shard.gather) std::tie(whole, scores) = head.merge(shard.gather(whole));
    if (gradient != nullptr) head.backward(whole, gradient_of(gradient->loss, 0, scores), *gradient);
    return scores;
  };
  return options.method == Method::tall_tiles ? score(simt::TallTile()) : score(simt::WideTile());
}

}  // namespace troupe::gpu
