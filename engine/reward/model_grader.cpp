#include <algorithm>

#include <troupe/engine/reward/grader.hpp>

namespace troupe {
namespace {

class ModelGrader final : public Grader {
 public:
  explicit ModelGrader(std::string role) : role_(std::move(role)) {}

  void score(const std::shared_ptr<const Group>& group, const Done& done) override {
    Verdict verdict;
    for (const Trajectory& sample : group->samples) {
      const auto figure = std::ranges::find(sample.details, role_, &Figure::name);
      verdict.scores.push_back(figure == sample.details.end() ? Score() : Score{figure->value});
    }
    done(std::move(verdict));
  }

 private:
  std::string role_;
};

}  // namespace

std::unique_ptr<Grader> model_grader(const RewardPart& part) { return std::make_unique<ModelGrader>(part.role); }

}  // namespace troupe
