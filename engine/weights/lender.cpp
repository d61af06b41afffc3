#include <algorithm>

#include <troupe/engine/weights/lender.hpp>

namespace troupe {

void Lender::ask(const Open& open) {
  if (const auto found = loans_.find(open.reader); found == loans_.end() || found->second.attempt != open.attempt) {
    release(open.reader);
    loans_.emplace(open.reader, Loan{open.attempt, staging_.find(open.channel, open.version)});
  }
  auto& held = loans_.at(open.reader).held;
  held.erase(held.begin(), held.lower_bound(open.finished));
  asked_.push_back(open);
}

std::optional<std::pair<std::string, Opened>> Lender::next_answer() {
  const auto is_gone = [](const Loan& loan) { return !loan.snapshot || loan.snapshot->revoked(); };
  const auto next = std::ranges::find_if(asked_, [&](const Open& open) {
    const Loan& loan = loans_.at(open.reader);
    return is_gone(loan) || loan.snapshot->has(open.bucket);
  });
  if (next == asked_.end()) return std::nullopt;
  const Open open = std::move(*next);
  asked_.erase(next);
  Loan& loan = loans_.at(open.reader);
  Opened answer{.attempt = open.attempt, .gone = is_gone(loan)};
  if (!answer.gone) {
    std::tie(loan.held[open.bucket], answer.bucket) = loan.snapshot->open(open.bucket);
    loan.bytes += loan.snapshot->bytes_in(open.bucket);
  }
  return std::pair(open.reader, std::move(answer));
}

std::optional<Lender::Served> Lender::release(const std::string& reader) {
  std::erase_if(asked_, [&](const Open& open) { return open.reader == reader; });
  const auto loan = loans_.extract(reader);
  if (loan.empty() || loan.mapped().bytes == 0) return std::nullopt;
  return Served{loan.mapped().snapshot->manifest().version, loan.mapped().bytes};
}

}  // namespace troupe
