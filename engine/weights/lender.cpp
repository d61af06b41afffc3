#include <algorithm>

#include <troupe/engine/weights/changes.hpp>
#include <troupe/engine/weights/lender.hpp>

namespace troupe {

void Lender::ask(const Open& open) {
  if (const auto found = loans_.find(open.reader); found == loans_.end() || found->second.attempt != open.attempt) {
    release(open.reader);
    loans_.emplace(open.reader, Loan{open.attempt, staging_.find(open.channel, open.version)});
  }
  auto& held = loans_.at(open.reader).held;
  held.erase(held.begin(), held.lower_bound(open.finished));
  if (open.bucket != no_bucket) asked_.push_back(open);
}

bool Lender::must_wait(const Open& open) const {
  if (open.channel < Channel::trainer || !loans_.at(open.reader).held.empty()) return false;
  return std::ranges::count_if(loans_, [](const auto& loan) {
           return !loan.second.held.empty() && loan.second.snapshot->manifest().channel >= Channel::trainer;
         }) >= 2;
}

std::optional<std::pair<std::string, Opened>> Lender::next_answer() {
  const auto next = std::ranges::find_if(asked_, [&](const Open& open) {
    const auto& snapshot = loans_.at(open.reader).snapshot;
    return !snapshot || snapshot->revoked() || (snapshot->has(open.bucket) && !must_wait(open));
  });
  if (next == asked_.end()) return std::nullopt;
  const Open open = std::move(*next);
  asked_.erase(next);
  Loan& loan = loans_.at(open.reader);
  if (open.skips) return std::pair(open.reader, Opened{.attempt = open.attempt});
  auto opened = loan.snapshot ? loan.snapshot->open(open.bucket, open.base) : std::nullopt;
  Opened answer{.attempt = open.attempt, .gone = !opened};
  if (opened) {
    std::tie(loan.held[open.bucket], answer.bucket) = std::move(*opened);
    const std::vector<std::uint64_t>& ends = answer.bucket.change_ends;
    loan.bytes += ends.empty() ? loan.snapshot->bytes_in(open.bucket) : ends.back() * sizeof(Change);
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
