#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_all.hpp>

#include "support/ranks.hpp"
#include "support/twins.hpp"
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/kernels/cpu/softmax.hpp>
#include <troupe/kernels/head/head.hpp>
#include <troupe/kernels/matmul/matmul.hpp>
#include <troupe/kernels/matmul/packed_matrix.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>

using namespace troupe;
using test::check_against_twin;
using test::each_case;
using test::random_int;
using test::relative_error;

namespace {

at::Tensor scores(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets, double temperature) {
  const TokenScores result = linear_cross_entropy(hidden, weight, targets, temperature);
  return at::stack({result.logprob, result.entropy});
}

void check_head(std::int64_t rows, std::int64_t vocabulary, std::int64_t width, double temperature,
                std::int64_t shards = 1) {
  const auto hidden = at::randn({rows, width}), weight = at::randn({vocabulary, width}).mul(0.5);
  const auto targets = at::randint(vocabulary, {rows}, at::kLong), direction = at::randn({2, rows});
  const auto loss = [&](std::int64_t first, const TokenScores& part) {
    return at::stack({part.logprob.exp(), part.entropy}).mul(direction.narrow(1, first, part.logprob.size(0))).sum();
  };
  const auto h = hidden.to(at::kDouble).requires_grad_(), w = weight.to(at::kDouble).requires_grad_();
  const auto all = h.mm(w.t()).div(temperature).log_softmax(-1);
  const TokenScores expected{all.gather(1, targets.unsqueeze(1)).squeeze(1), all.exp().mul(all).sum(-1).neg()};
  loss(0, expected).backward();

  // The kernel, and in double precision its twin.
  for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
    std::vector<TokenScores> got(shards);
    Tensors dhidden(shards), shared(shards);
    const auto dweight = at::zeros_like(weight, type);
    std::barrier meeting(shards);
    test::on_each_rank(shards, [&](std::size_t rank) {
      const std::int64_t largest = (vocabulary + shards - 1) / shards,
                         first = static_cast<std::int64_t>(rank) * largest;
      const auto gather = [&](const at::Tensor& own) {
        shared[rank] = own;
        meeting.arrive_and_wait();
        auto stacked = at::stack(shared);
        meeting.arrive_and_wait();
        return stacked;
      };
      HeadGradient gradient{loss, dweight.slice(0, first, first + largest)};
      got[rank] =
          linear_cross_entropy(hidden.to(type), weight.to(type).slice(0, first, first + largest), targets, temperature,
                               &gradient, shards > 1 ? VocabularyShard{first, largest, gather} : VocabularyShard{});
      dhidden[rank] = gradient.hidden;
    });
    CHECK(relative_error(got.back().logprob, expected.logprob) < 2e-5);
    CHECK(relative_error(got.back().entropy, expected.entropy) < 2e-5);
    CHECK(got.front().logprob.equal(got.back().logprob));
    CHECK(relative_error(at::stack(dhidden).sum(0), h.grad()) < 2e-5);
    CHECK(relative_error(dweight, w.grad()) < 2e-5);
  }
}

PackedMatrix empty_matrix(std::int64_t outputs, std::int64_t inputs, at::ScalarType type) {
  return {outputs, inputs, at::empty({PackedMatrix::stored_values(outputs, inputs, type)}, type)};
}

PackedMatrix packed_matrix(const at::Tensor& weight) {
  PackedMatrix packed = empty_matrix(weight.size(0), weight.size(1), at::kFloat);
  packed.store(0, weight.flatten(), false);
  return packed;
}

}  // namespace

TEST_CASE("norm, activation and rotation match their twins") {
  each_case([] {
    const auto rows = random_int(1, 200), width = random_int(2, 150);
    check_against_twin([](const Tensors& x) { return troupe::rms_norm(x[0], x[1], 1e-5); },
                       {at::randn({rows, width}), at::randn({width})});
    check_against_twin([](const Tensors& x) { return swiglu(x[0]); }, {at::randn({rows, 2 * width}).mul(30)});
    const HeadShape shape{random_int(1, 7), random_int(1, 3), 2 * random_int(1, 40)};
    const auto angles =
        at::randn({rows, random_int(0, 1) == 0 ? shape.head_dim / 2 : random_int(1, shape.head_dim / 2)});
    check_against_twin([&](const Tensors& x) { return rope(x[0], angles.cos(), angles.sin(), shape); },
                       {at::randn({rows, shape.qkv_width()})});
  });
}

TEST_CASE("each activation matches its twin, and gives a value the same bits at any place") {
  const Activation activation =
      GENERATE(Activation::sigmoid, Activation::silu, Activation::softplus, Activation::gelu, Activation::gelu_tanh);
  each_case([activation] {
    const auto rows = random_int(2, 30), width = random_int(2, 70);
    const auto x = at::randn({rows, 2 * width}).mul(at::randn({rows, 1}).mul(2).exp());
    check_against_twin([&](const Tensors& in) { return activate(activation, in[0]); }, {x});
    check_against_twin([&](const Tensors& in) { return activate(activation, in[0].slice(1, width), in[1]); },
                       {x, at::randn({rows, width})});
    CHECK(activate(activation, x.view({-1, 1})).view_as(x).equal(activate(activation, x)));
  });
}

TEST_CASE("the fused head matches the full logits, in both outputs and their gradients") {
  each_case([] {
    check_head(random_int(1, 40), random_int(2, 2500), random_int(2, 24), at::rand({1}).item<double>() + 0.5);
  });
  // More rows than one block holds.
  check_head(1100, 1030, 4, 1);
}

TEST_CASE("shards of the vocabulary give the whole head, uneven and empty ones too") {
  each_case([] { check_head(random_int(1, 40), random_int(2, 300), random_int(2, 24), 0.7, random_int(2, 4)); });
  check_head(1100, 1031, 4, 1, 2);
  check_head(5, 3, 4, 1, 4);
}

TEST_CASE("a ragged last tile adds nothing when all logits are far below 0, or one is far above") {
  each_case([] {
    auto logits = at::randn({1031, 1}).sub(1000);
    if (random_int(0, 1) == 1) logits[random_int(0, 1030)] = 500;
    const auto hidden = at::ones({3, 1}), targets = at::randint(1031, {3}, at::kLong);
    const auto expected = scores(hidden.to(at::kDouble), logits.to(at::kDouble), targets, 1);
    CHECK(relative_error(scores(hidden, logits, targets, 1), expected) < 1e-6);
  });
  CHECK_THROWS(scores(at::ones({1, 1}), at::ones({4, 1}), at::full({1}, 4, at::kLong), 1));
}

TEST_CASE("a product of bfloat16 is summed in float32, whichever side is long") {
  const auto [rows, depth, columns] =
      GENERATE(std::array{9001, 500, 3}, std::array{3, 9001, 500}, std::array{3, 500, 9001});
  at::manual_seed(0);
  const auto left = at::randn({rows, depth}, at::kBFloat16), right = at::randn({columns, depth}, at::kBFloat16).t();
  const auto expected = left.to(at::kDouble).mm(right.to(at::kDouble)), sum = at::ones({rows, columns});
  matmul_into(sum, left, right, /*accumulate=*/true);
  CHECK(relative_error(sum.sub(1), expected) < 1e-5);
  CHECK(relative_error(product(left, right), expected) < 0x1p-8);
}

TEST_CASE("a product of bfloat16 takes odd sizes, strides and offsets on either side") {
  each_case([] {
    for (int round = 0; round < 8; ++round) {
      const auto size = [] { return random_int(0, 3) == 0 ? random_int(1, 3) : random_int(1, 700); };
      const auto matrix = [](std::int64_t rows, std::int64_t columns) {
        const auto within = [](std::int64_t height, std::int64_t width) {
          return at::randn({height, width + random_int(2, 3)}, at::kBFloat16).narrow(1, random_int(0, 2), width);
        };
        return random_int(0, 1) == 0 ? within(rows, columns) : within(columns, rows).t();
      };
      const auto left = matrix(size() / 8 + 1, size()), right = matrix(left.size(1), size() / 8 + 1);
      const auto out = at::full({left.size(0), right.size(1)}, NAN);
      matmul_into(out, left, right);
      CHECK(out.sub(left.to(at::kDouble).mm(right.to(at::kDouble))).abs().max().item<double>() < 2e-4);
    }
  });
}

TEST_CASE("a packed matrix, stored in any pieces, multiplies like the plain one and the same in any batch") {
  const at::ScalarType type = GENERATE(at::kFloat, at::kBFloat16, at::kHalf);
  each_case([type] {
    const auto rows = random_int(1, 220), outputs = random_int(1, 300), inputs = random_int(1, 600);
    const bool input_major = random_int(0, 2) == 0;
    const auto weight = at::randn({outputs, inputs}, type).to(at::kFloat), x = at::randn({rows, inputs});
    const auto stored = input_major ? weight.t().contiguous() : weight;
    PackedMatrix packed = empty_matrix(outputs, inputs, type);
    for (std::int64_t first = 0, count = 0; first < weight.numel(); first += count) {
      count = random_int(1, weight.numel() - first);
      packed.store(first, stored.flatten().narrow(0, first, count), input_major);
    }
    const auto read_back = at::zeros_like(stored, at::MemoryFormat::Contiguous);
    for (std::int64_t first = 0, count = 0; first < weight.numel(); first += count) {
      count = random_int(1, weight.numel() - first);
      packed.read(first, read_back.view(-1).narrow(0, first, count), input_major);
    }
    CHECK(read_back.equal(stored));
    CHECK(packed.rows(at::arange(outputs, at::kLong)).equal(weight));
    use_threads(2);
    const auto together = packed.multiply(x);
    CHECK(relative_error(together, x.to(at::kDouble).mm(weight.to(at::kDouble).t())) < 1e-5);
    use_threads(1);
    const auto row = random_int(0, rows - 1);
    CHECK(packed.multiply(x.narrow(0, row, 1)).equal(together.narrow(0, row, 1)));
    CHECK(packed_matrix(weight).multiply(x).equal(together));
  });
}

TEST_CASE("in int8 each weight is within half a step of its block's scale, and the product is that of those weights") {
  each_case([] {
    const auto outputs = random_int(1, 100), inputs = random_int(1, 300);
    const auto weight = at::randn({outputs, inputs}).mul(at::randn({outputs, inputs}).exp());
    weight[0].zero_();
    PackedMatrix packed = empty_matrix(outputs, inputs, at::kChar);
    packed.quantize(packed_matrix(weight));
    const auto rounded = packed.rows(at::arange(outputs, at::kLong));
    for (std::int64_t first = 0; first < inputs; first += 64) {
      const auto exact = weight.slice(1, first, first + 64);
      CHECK(rounded.slice(1, first, first + 64)
                .sub(exact)
                .abs()
                .le(exact.abs().amax(1, true).div(253.9))
                .all()
                .item<bool>());
    }
    const auto x = at::randn({random_int(1, 40), inputs}), together = packed.multiply(x);
    CHECK(together.allclose(x.mm(rounded.t()), 1e-4, 1e-3));
    CHECK(packed.multiply(x.narrow(0, 0, 1)).equal(together.narrow(0, 0, 1)));

    weight[-1][random_int(0, inputs - 1)] = random_int(0, 1) == 0 ? NAN : INFINITY;
    packed.quantize(packed_matrix(weight));
    CHECK(packed.multiply(x).select(1, -1).isnan().all().item<bool>());
  });
}

TEST_CASE("the matrix product takes either side transposed, and adds or overwrites") {
  use_threads(2);
  each_case([] {
    for (int layout = 0; layout < 8; ++layout) {
      const auto size = [] { return random_int(0, 3) == 0 ? random_int(1, 3) : random_int(1, 1300); };
      const auto matrix = [](std::int64_t rows, std::int64_t columns, bool transposed) {
        return transposed ? at::randn({columns, rows + 3}).narrow(1, 1, rows).t() : at::randn({rows, columns});
      };
      const auto rows = size(), depth = size() / 2, columns = size() / 8 + 1;
      const auto left = matrix(rows, depth, (layout & 1) != 0), right = matrix(depth, columns, (layout & 2) != 0);
      const bool accumulate = (layout & 4) != 0;
      const auto out = at::full({rows, columns}, accumulate ? 2 : NAN);
      cpu_matmul_into(out, left, right, accumulate);
      CHECK(out.sub(accumulate ? 2 : 0).sub(left.to(at::kDouble).mm(right.to(at::kDouble))).abs().max().item<double>() <
            2e-4);
    }
  });
}

TEST_CASE("the exponential is within two roundings of the exact one, 0 far below, and passes NaN on") {
  each_case([] {
    const auto x = at::rand({10'001}).pow(3).mul(-60), got = at::empty_like(x);
    const auto exponentiate = [&] {
      cpu::exp_shifted(x.const_data_ptr<float>(), x.numel(), 0, 1, got.data_ptr<float>());
    };
    exponentiate();
    CHECK(got.div(x.to(at::kDouble).exp()).sub(1).abs().max().item<double>() < std::numeric_limits<float>::epsilon());
    x.narrow(0, 0, 4).copy_(at::tensor({0.0F, -61.0F, -INFINITY, NAN}));
    exponentiate();
    CHECK(got.narrow(0, 0, 3).equal(at::tensor({1.0F, 0.0F, 0.0F})));
    CHECK(got[3].isnan().item<bool>());
  });
}

TEST_CASE("a sum of squares keeps millions of small terms") {
  auto x = at::full({5'000'001}, 1e-3);
  x[0] = 100;
  CHECK(std::abs(sum_of_squares(x) - 10'005) < 1e-2);
}
