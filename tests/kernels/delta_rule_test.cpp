#include "support/forests.hpp"
#include "support/twins.hpp"
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/kernels/delta_rule/delta_rule.hpp>

using namespace troupe;
using namespace troupe::test;

namespace {

DeltaShape random_shape() {
  const auto key_heads = random_int(1, 2);
  return {key_heads, key_heads * random_int(1, 3), random_int(2, 40), random_int(1, 40), random_int(1, 5)};
}

/// Some heads forget within a token, and others over hundreds.
Tensors random_input(std::int64_t rows, DeltaShape shape) {
  const auto rates = at::rand({shape.value_heads}).mul(9).sub(6).exp();
  return {at::randn({rows, shape.qkv_width()}), at::randn({shape.qkv_width(), shape.taps}),
          at::rand({rows, shape.value_heads}).mul(rates).neg(), at::randn({rows, shape.value_heads}).mul(2).sigmoid()};
}

at::Tensor over_forest(const Tensors& x, const std::vector<Segment>& forest, DeltaShape shape) {
  return plan_delta_rule(forest, shape, x[0].options())({x[0], x[1], x[2], x[3]});
}

/// Feeds each segment into a slot of its own, in runs of random lengths.
at::Tensor through_cache(const Tensors& x, const std::vector<Segment>& forest, DeltaShape shape, bool allows_chunks) {
  const DeltaStates states = make_delta_states(std::ssize(forest), shape, at::kCPU);
  for (const at::Tensor& unused : {states.recent, states.matrices}) unused.fill_(NAN);
  Tensors outputs;
  for (int i = 0; i < std::ssize(forest); ++i) {
    for (std::int64_t done = 0, rows = 0; done < forest[i].rows; done += rows) {
      rows = random_int(1, forest[i].rows - done);
      const PagedBatch batch{.runs = {{0, static_cast<std::int32_t>(rows), done == 0 ? forest[i].parent : i, i}},
                             .allows_chunks = allows_chunks};
      const auto own = [&](const at::Tensor& all) { return all.narrow(0, forest[i].first_row + done, rows); };
      outputs.push_back(
          plan_cached_delta_rule(batch, shape, x[0].options())({own(x[0]), x[1], own(x[2]), own(x[3])}, states));
    }
  }
  return at::cat(outputs);
}

/// Its segments end on both sides of a chunk's end.
std::vector<Segment> forest_of(std::int64_t most) { return random_forest(most, {1, 2, 17, 63, 64, 65, 130}); }

}  // namespace

TEST_CASE("the chunked delta rule matches its twin over any forest, in all four gradients too") {
  each_case([] {
    const DeltaShape shape = random_shape();
    const std::vector<Segment> forest = forest_of(7);
    check_against_twin([&](const Tensors& x) { return over_forest(x, forest, shape); },
                       random_input(forest.back().end_row(), shape));
  });
}

TEST_CASE("the recurrent and the chunked delta rule agree, however a sequence is cut into runs") {
  each_case([] {
    const DeltaShape shape = random_shape();
    const std::vector<Segment> forest = forest_of(4);
    const Tensors input = random_input(forest.back().end_row(), shape);
    Tensors exact;
    for (const at::Tensor& x : input) exact.push_back(x.to(at::kDouble));
    const auto expected = through_cache(exact, forest, shape, false),
               steps = through_cache(input, forest, shape, false);
    CHECK(relative_error(over_forest(exact, forest, shape), expected) < 1e-6);
    CHECK(relative_error(steps, expected) < 1e-5);
    CHECK(relative_error(through_cache(input, forest, shape, true), expected) < 1e-5);
    CHECK(through_cache(input, forest, shape, false).equal(steps));
  });
}

TEST_CASE("the chunked delta rule stays exact when one token repeats and nothing decays") {
  at::manual_seed(0);
  const DeltaShape shape{1, 1, 16, 16, 4};
  const Tensors input{at::randn({1, 48}).repeat({128, 1}), at::randn({48, 4}), at::zeros({128, 1}), at::ones({128, 1})};
  const std::vector<Segment> forest = prompt_with(128, {});
  const auto expected = through_cache(input, forest, shape, false);
  CHECK(relative_error(over_forest(input, forest, shape), expected) < 1e-5);
  CHECK(relative_error(plain::plan_delta_rule(forest, shape, at::kCPU)({input[0], input[1], input[2], input[3]}),
                       expected) < 1e-5);
}

TEST_CASE("the delta rule and its gradients have the same bits on any number of threads") {
  at::manual_seed(0);
  const DeltaShape shape{2, 4, 32, 48, 4};
  const std::vector<Segment> forest = prompt_with(100, {70, 1, 64});
  const Tensors input = random_input(235, shape);
  const auto on_threads = [&](int threads) {
    use_threads(threads);
    BackwardGraph graph;
    const auto output = graph.record([&](const Tensors& x) { return over_forest(x, forest, shape); }, input);
    Tensors all{output.flatten()};
    for (const at::Tensor& gradient : graph.backward(output)) all.push_back(gradient.flatten());
    return at::cat(all);
  };
  const auto alone = on_threads(1);
  CHECK(on_threads(3).equal(alone));
  CHECK(on_threads(2).equal(alone));
}
